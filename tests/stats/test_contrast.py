import numpy as np
import pandas as pd
import pytest
from scipy import stats

from rag_circuits.core.errors import InputError
from rag_circuits.stats import bootstrap as resampling
from rag_circuits.stats.bootstrap import Estimate, bootstrap, mean, paired_difference, proportion, spearman
from rag_circuits.stats.calibration import calibration_error, correction_gain, reliability
from rag_circuits.stats.contrast import (
    _adjusted_area,
    _basis,
    _rank_gap,
    auroc,
    auroc_difference,
    auroc_within_kinds,
    contrast,
    holm,
)

GROUPS = np.arange(40).repeat(4)
LABELS = np.arange(160) < 60


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def few_draws(monkeypatch):
    monkeypatch.setattr(resampling, "_DRAWS", 200)


def clustered(rng):
    "Standard normal values that are nearly equal within a group."
    return 0.96 * rng.normal(size=40)[GROUPS] + 0.28 * rng.normal(size=160)


def correlated(rng, r, groups=GROUPS):
    x = clustered(rng)
    return spearman(x, r * x + np.sqrt(1 - r**2) * clustered(rng), groups=groups)


def shifted(rng, by):
    shared = 10 * clustered(rng)
    return paired_difference(shared + clustered(rng) + by, shared, groups=GROUPS)


def separated(rng, by, groups=GROUPS):
    return auroc(clustered(rng) + by * LABELS, LABELS, groups=groups)


def confounded(rng, effect=0.0, shape=np.exp, prompt_weight=0.0, n=200):
    answer, prompt = rng.normal(size=(2, n))
    length = answer + prompt_weight * prompt
    correct = rng.normal(size=n) > length + 0.5
    values = shape(-length + 0.3 * rng.normal(size=n) + effect * correct)
    return values, correct, np.column_stack([answer, prompt])


def covers(estimates, truth):
    return np.mean([e.low <= truth <= e.high for e in estimates])


def alarms(estimates):
    assert all(e.estimable for e in estimates)
    return np.mean([e.p < 0.05 for e in estimates])


@pytest.mark.parametrize(
    ("estimator", "truth"),
    [
        (lambda rng: mean(clustered(rng) + 2, groups=GROUPS), 2),
        (lambda rng: proportion(clustered(rng) > 1, groups=GROUPS), stats.norm.sf(1)),
        (lambda rng: proportion(rng.random(30) < 0.1), 0.1),
        (lambda rng: shifted(rng, 0.7), 0.7),
        (lambda rng: correlated(rng, 0.6), 6 / np.pi * np.arcsin(0.3)),
        (lambda rng: separated(rng, 1.5), stats.norm.cdf(1.5 / np.sqrt(2))),
    ],
    ids=["mean", "grouped proportion", "proportion", "paired", "spearman", "auroc"],
)
def test_intervals_cover_a_planted_value(estimator, truth, rng, few_draws):
    assert 0.9 <= covers([estimator(rng) for _ in range(200)], truth) <= 0.99


@pytest.mark.parametrize(("estimator", "effect"), [(shifted, 0.7), (correlated, 0.6), (separated, 1.5)])
def test_tests_find_an_effect_and_rarely_invent_one(estimator, effect, rng, few_draws):
    assert 0.01 <= alarms([estimator(rng, 0) for _ in range(200)]) <= 0.09
    assert alarms([estimator(rng, effect) for _ in range(40)]) >= 0.85


def test_ignoring_groups_raises_false_alarms(rng, few_draws):
    assert alarms([separated(rng, 0, groups=None) for _ in range(100)]) > 0.2


@pytest.mark.parametrize(
    "design",
    [{}, {"prompt_weight": 1.0}, {"shape": lambda x: np.minimum(np.round(x), 0)}],
    ids=["curved", "both lengths", "saturated with ties"],
)
def test_a_pure_length_confound_disappears_when_adjusted(design, rng, few_draws):
    samples = [confounded(rng, **design) for _ in range(100)]
    assert alarms([auroc(values, correct) for values, correct, _ in samples[:10]]) == 1
    adjusted = [auroc(values, correct, covariates=lengths) for values, correct, lengths in samples]
    assert alarms(adjusted) <= 0.1
    assert np.mean([e.value for e in adjusted]) == pytest.approx(0.5, abs=0.015)


def test_a_real_effect_survives_adjustment(rng):
    values, correct, lengths = confounded(rng, effect=0.5)
    found = contrast(values, correct, groups=None, covariates=pd.DataFrame(lengths))
    assert 0.55 < found.adjusted.low < found.adjusted.value < found.auroc.value
    assert found.correct.value == pytest.approx(values[correct].mean())
    assert found.wrong.value == pytest.approx(values[~correct].mean())
    assert found.adjusted == auroc(values, correct, covariates=np.exp(lengths))


def test_each_draw_is_ranked_and_fitted_afresh(rng):
    values, correct, lengths = confounded(rng, shape=np.round)
    basis, counts = _basis(lengths.T), rng.poisson(size=200)
    rows = np.arange(200).repeat(counts)
    wins = stats.mannwhitneyu(values[rows][correct[rows]], values[rows][~correct[rows]]).statistic
    area = wins / correct[rows].sum() / (~correct[rows]).sum()
    assert _rank_gap(values, 1.0 * correct)(1.0 * counts[None]) == pytest.approx([area])
    scores, design = stats.norm.ppf((stats.rankdata(values) - 0.5) / 200), np.column_stack([correct, basis])
    [slope, *_], [left], *_ = np.linalg.lstsq(design[rows], scores[rows])
    adjusted = stats.norm.cdf(slope / np.sqrt(2 * left / (len(rows) - design.shape[1])))
    assert _adjusted_area(values, 1.0 * correct, basis)(1.0 * counts[None]) == pytest.approx([adjusted])


def test_values_equal_scipys_with_ties(rng):
    x, y = rng.integers(5, size=(2, 160))
    wilson = stats.binomtest(60, 160).proportion_ci(method="wilson")
    assert auroc(x, LABELS).value == pytest.approx(stats.mannwhitneyu(x[:60], x[60:]).statistic / 6000)
    assert spearman(x, y).value == pytest.approx(stats.spearmanr(x, y).statistic)
    assert (proportion(LABELS).low, proportion(LABELS).high) == pytest.approx(tuple(wilson))


def test_any_statistic_gets_the_same_draws_as_the_fast_estimators(rng):
    x, y = clustered(rng), clustered(rng)
    slow = bootstrap(lambda a, b: a.mean() - b.mean(), x, y, groups=GROUPS, null=0)
    fast = paired_difference(x, y, groups=GROUPS)
    assert (slow.low, slow.high, slow.p) == pytest.approx((fast.low, fast.high, fast.p))


def test_the_seed_decides_the_draws_and_the_order_of_rows_does_not(rng):
    x, names, order = clustered(rng), pd.Series(GROUPS).astype(str), rng.permutation(160)
    assert mean(x, groups=names).low == pytest.approx(mean(x[order], groups=names[order]).low)
    assert mean(x, groups=names).low != mean(x, groups=names, seed=1).low


def test_the_auroc_test_agrees_with_its_interval(rng, few_draws):
    estimates = [separated(rng, 0.7) for _ in range(50)]
    assert 0 < alarms(estimates) < 1
    assert all((e.p < 0.05) == (not e.low <= 0.5 <= e.high) for e in estimates)


def test_perfect_separation_keeps_a_width():
    few, many = (auroc(np.arange(2 * k), np.arange(2 * k) >= k) for k in (5, 50))
    assert (few.value, few.high) == pytest.approx((1, 1))
    assert few.low < 0.6 < 0.9 < many.low < 1


def test_missing_rows_are_counted(rng):
    values, labels = clustered(rng), pd.Series(LABELS, dtype="boolean")
    values[[0, 100]], labels[1] = (np.nan, np.inf), pd.NA
    found = contrast(values, labels, groups=GROUPS)
    assert [(e.n, e.missing) for e in (found.auroc, found.correct, found.wrong)] == [
        (157, 3),
        (58, 1),
        (99, 1),
    ]
    assert str(found.auroc).endswith("(3 missing)")


RAMP = np.arange(160.0)


@pytest.mark.parametrize(
    ("estimate", "reason"),
    [
        (lambda: auroc([], [], covariates=np.empty((0, 2))), "too few rows (0; 5 needed)"),
        (lambda: auroc(RAMP, RAMP >= 0), "every row is in one class"),
        (lambda: auroc(RAMP, RAMP < 3), "too few rows (3; 5 needed) in one class"),
        (lambda: auroc(RAMP, RAMP < 12, groups=GROUPS), "too few groups (3; 5 needed) in one class"),
        (lambda: auroc(RAMP * 0 + 7, LABELS), "every value is 7"),
        (lambda: auroc(RAMP * np.nan, LABELS), "too few rows (0; 5 needed) (160 missing)"),
        (lambda: auroc(RAMP[:12], RAMP[:12] % 2, covariates=RAMP[:12]), "(12; 15 needed) to adjust"),
        (lambda: auroc(RAMP, LABELS, covariates=LABELS), "the covariates determine the label"),
        (lambda: auroc(RAMP, RAMP % 2, covariates=-RAMP), "the covariates determine the value"),
        (lambda: mean([1, 2, 3]), "too few rows (3; 5 needed)"),
        (lambda: mean([0.1] * 9), "every resample gives 0.1"),
        (lambda: paired_difference(RAMP, RAMP), "every resample gives 0"),
        (lambda: auroc_difference(range(28), [0] * 14 + [1] * 14, [0] * 14 + [1] * 14), "resample gives 0"),
        (lambda: proportion([None]), "too few rows (0; 1 needed) (1 missing)"),
        (lambda: calibration_error([], [], equal_bins=6), "too few rows (0; 5 needed)"),
        (lambda: spearman([], []), "too few rows (0; 5 needed)"),
        (lambda: spearman(RAMP, RAMP * 0), "one of the two columns is constant"),
        (lambda: spearman(RAMP, RAMP == 0), "% of the resamples"),
        (lambda: bootstrap(lambda x: np.nan, RAMP), "undefined on these rows"),
    ],
)
def test_what_cannot_be_estimated_says_why(estimate, reason):
    found = estimate()
    assert str(found).startswith("not estimable: ")
    assert str(found).endswith(reason)
    assert np.isnan([found.value, found.low, found.high, found.p]).all()


def test_a_constant_covariate_changes_nothing(rng):
    values = clustered(rng)
    assert auroc(values, LABELS, covariates=RAMP * 0).low == pytest.approx(auroc(values, LABELS).low)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: auroc(RAMP, RAMP), "true, false or missing, not 2"),
        (lambda: proportion([0.5]), "true, false or missing, not 0.5"),
        (lambda: mean(RAMP, groups=[1, 2]), "differ in length"),
        (lambda: mean([1, 2], groups=["a", None]), "have no group"),
        (lambda: mean(["one"]), "a column of numbers"),
        (lambda: mean([[1, 2]]), "one value for each row"),
        (lambda: calibration_error([0.5], [1], equal_bins=0), "at least 1"),
        (lambda: holm([1.5]), "between 0 and 1"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_estimates_print_the_decimals_that_they_need():
    assert str(Estimate(0.612, 0.521, 0.703)) == "0.61 [0.52, 0.70]"
    assert str(Estimate(0.99812, 0.99791, 0.99834)) == "0.99812 [0.99791, 0.99834]"
    assert f"{Estimate(0.612, 0.521, 0.703):.1f}" == "0.6 [0.5, 0.7]"


def test_holm_by_hand():
    given = np.array([0.04, 0.01, np.nan, 0.03, 0.9])
    assert holm(given) == pytest.approx([0.09, 0.04, np.nan, 0.09, 0.9], nan_ok=True)
    assert given[0] == 0.04
    assert list(holm([0.6, 0.7])) == [1, 1]
    assert len(holm([])) == 0


def test_holm_controls_the_family_and_keeps_a_strong_effect(rng, monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)  # statsmodels collects in every call, which is slow
    corrected = np.array([holm([1e-4, *rng.random(20)]) for _ in range(1000)])
    assert (corrected[:, 0] < 0.05).all()
    assert 0.03 < (corrected[:, 1:] < 0.05).any(axis=1).mean() < 0.07


def test_the_calibration_error_of_a_calibrated_signal_has_an_interval_that_reaches_zero(rng):
    sure = rng.random(300)
    calibrated, twice_too_sure = (calibration_error(sure, rng.random(300) < p) for p in (sure, sure / 2))
    assert calibrated.low < 0.01 < calibrated.value < calibrated.high
    assert 0.15 < twice_too_sure.low < 0.25 < twice_too_sure.high


@pytest.mark.parametrize(("equal_bins", "sizes", "error"), [(None, [2, 6], 0.175), (2, [4, 4], 0.225)])
def test_calibration_by_hand(equal_bins, sizes, error):
    rows = pd.DataFrame({"sure": [0.1] * 2 + [0.9] * 2 + [0.95] * 4, "correct": [1, 0, 1, 1, 1, 1, 1, 0]})
    rows = rows.assign(group=range(8))[::-1]
    bins = reliability(rows, "sure", equal_bins=equal_bins)
    assert bins["N"].tolist() == sizes
    gaps = np.abs(bins["confidence"] - [accuracy.value for accuracy in bins["accuracy"]])
    found = calibration_error(rows["sure"], rows["correct"], equal_bins=equal_bins)
    assert found.value == pytest.approx(np.average(gaps, weights=sizes)) == pytest.approx(error)


def test_the_calibration_gain_is_that_of_resampled_rows(rng, few_draws):
    def error(sure, right):
        return np.abs(np.bincount((10 * sure).astype(int), sure - right)).sum() / len(sure)

    sure = rng.random(160)
    columns = sure, sure / 2, rng.random(160) < sure / 2
    slow = bootstrap(lambda a, b, right: error(a, right) - error(b, right), *columns, groups=GROUPS, null=0)
    fast = correction_gain(*columns, GROUPS)
    assert (slow.value, slow.low, slow.high, slow.p) == pytest.approx(
        (fast.value, fast.low, fast.high, fast.p)
    )


def test_the_draws_are_numpys_for_the_seed():
    picked = np.random.default_rng(3).integers(40, size=(2000, 40))
    weights = np.concatenate([*resampling.complete_rows([RAMP], GROUPS).weights(3)])
    np.testing.assert_array_equal(weights[:, ::4], [np.bincount(row, minlength=40) for row in picked])


@pytest.mark.parametrize("explained", [0.3, 0.9])
@pytest.mark.parametrize("shift", [0.36, 1.0])
def test_a_planted_effect_is_recovered_under_a_strong_confounder(explained, shift, rng, few_draws):
    length = rng.normal(size=4000)
    correct = rng.random(4000) < 1 / (1 + np.exp(length))
    values = np.sqrt(explained / (1 - explained)) * length + shift * correct + rng.normal(size=4000)
    planted = stats.norm.cdf(shift / np.sqrt(2))  # the AUROC between rows of one length
    assert auroc(values, correct, covariates=length).value == pytest.approx(planted, abs=0.025)


def test_the_auroc_within_kinds_equals_counting_pairs(rng, few_draws):
    def share_in_order(values, labels, kinds):
        pairs = (labels[:, None] > labels) & (kinds[:, None] == kinds)
        order = (np.sign(values[:, None] - values) + 1) / 2
        return order[pairs].mean()

    kinds = np.r_[9, rng.integers(0, 3, 59)]  # one kind has a single row
    labels = rng.integers(0, 2, 60)
    values = rng.integers(0, 4, 60) + labels + kinds
    groups = np.arange(60) // 2
    ours = auroc_within_kinds(values, labels, kinds, groups=groups)
    counted = bootstrap(share_in_order, values, labels, kinds, groups=groups)
    assert (ours.value, ours.low, ours.high) == pytest.approx((counted.value, counted.low, counted.high))
