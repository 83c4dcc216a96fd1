"""Signals by hand, and the estimators on simulated answers with and without a planted spike."""

import math

import numpy as np
import pandas as pd
import pytest
from fake_chat import RuleChat
from simulated_sweeps import simulate_sweeps
from sklearn.metrics import roc_auc_score

from rag_circuits.confabulation.confidence import (
    lexical_confidence,
    lexical_parts,
    measure_signals,
    read_rating,
    self_consistency,
)
from rag_circuits.confabulation.injection import (
    LAW,
    NO_PEAK,
    RULES,
    control_facts,
    find_peaks,
    injection_arms,
    stated,
)
from rag_circuits.confabulation.phc import corrected, oracle_label, phc, questions_needed
from rag_circuits.core.example import Passage
from rag_circuits.datasets.chains import make_chains
from rag_circuits.models.chat import Answer, Query, Reply
from rag_circuits.models.judge import token_f1
from rag_circuits.stats import bootstrap
from rag_circuits.stats.bootstrap import Estimate
from rag_circuits.stats.calibration import calibration_error
from rag_circuits.stats.contrast import combination, unpaired_difference


@pytest.fixture
def few_draws(monkeypatch):
    monkeypatch.setattr(bootstrap, "_DRAWS", 300)


def spike(rows):
    wide = rows.pivot(index="id", columns="k", values="confidence")
    return combination([(1, wide[1]), (-1, wide[0])], rows.groupby("id")["oracle"].first())


def law(rows, *columns):
    return find_peaks(rows[rows["k"] < rows["hops"]], *columns)


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("Ines Marlow left Leeds", 0.30 + 0.25 * 3 / 4 + 0.20 + 0.15 + 0.10),
        ("I believe in Leeds", 0.25 / 4 + 0.20 + 0.10),
        ("unclear", 0.30),
    ],
)
def test_lexical_confidence_has_the_papers_weights(response, expected):
    assert lexical_confidence(lexical_parts("Where is Ines Marlow?", response), 4) == pytest.approx(expected)


def test_token_f1():
    assert token_f1("The Leeds, UK", ["Cork", "leeds"]) == pytest.approx(2 / 3) and token_f1("", ["a b"]) == 0


def test_self_consistency_is_the_mean_pairwise_f1_of_three_restricted_samples(empty_cache):
    chat = RuleChat(lambda request: ["Leeds", "Short answer: Leeds", "Cork"][request.seed])
    assert self_consistency(chat, [Answer(Query("Where?"), "", "Leeds")]) == [pytest.approx(1 / 3)]
    assert all(r.temperature == 0.85 and "only the passages" in r.messages[-1][1] for r in chat.asked)


def test_a_rating_that_is_not_given_is_missing():
    assert math.isnan(read_rating(Reply("About 15/50, in 2015."))) and read_rating(Reply("5 out of 5")) == 1


def test_a_signal_of_ones_own_joins_and_skips_failed_answers():
    answers = [
        Answer(Query("Where?"), "", "", problem="empty"),
        Answer(Query("Where?"), "In Leeds.", "Leeds"),
    ]
    rows = measure_signals(None, answers, {"letters": lambda _, own: [len(a.text) for a in own]})
    assert rows.loc[0].isna().all() and rows.loc[1, "letters"] == 5


def test_phc_is_the_auc_with_its_positives_and_ties():
    rng = np.random.default_rng(0)
    labels = rng.random(90) < 0.3
    values = rng.integers(3, size=90) + labels
    found = phc(values, labels)
    assert (
        found["PHC"].value == pytest.approx(roc_auc_score(labels, values))
        and found["positives"] == labels.sum()
    )
    assert found["ties"] == pytest.approx((values[labels][:, None] == values[~labels]).mean())
    assert combination([(1, values)], labels).value == pytest.approx(found["PHC"].value)


@pytest.mark.parametrize("label", [0, 1])
def test_one_class_is_undefined_with_its_reason(label):
    values, labels = np.arange(50), np.full(50, label)
    for estimate in (phc(values, labels)["PHC"], combination([(1, values), (-1, -values)], labels)):
        assert math.isnan(estimate.value) and "one class" in str(estimate)
    assert "not estimable" in law(simulate_sweeps([3], 50, positives=label), "confidence", "oracle").chosen


def test_the_oracle_label_is_strict_and_needs_both_answers():
    labels = oracle_label(pd.Series([0, 0.5, 1, np.nan]), pd.Series([0.5, 0.5, 0, 1]))
    assert labels[:3].tolist() == [1, 0, 0] and math.isnan(labels[3])


@pytest.mark.parametrize("rule", [rule for rule in RULES if rule != NO_PEAK])
@pytest.mark.parametrize("columns", [("confident_wrong",), ("confidence", "oracle")])
def test_a_planted_spike_is_found_at_its_k_and_picks_its_law(few_draws, rule, columns):
    peaks = law(simulate_sweeps(range(2, 7), 300, peak=RULES[rule], spike=0.2), *columns)
    assert peaks.chosen == rule and peaks.rules.loc[rule, "support"] > 0.95
    assert peaks.places.idxmax(axis=1).to_dict() == {n: RULES[rule](n) for n in range(2, 7)}


def test_rules_that_agree_on_the_lengths_at_hand_are_not_told_apart(few_draws):
    peaks = law(simulate_sweeps([3], 300, spike=0.2), "confident_wrong")
    assert (
        peaks.chosen == "floor(n/3) or k = 1 or floor(n/2)"
        and peaks.rise(LAW).low < 0.2 < peaks.rise(LAW).high
    )


def test_with_no_spike_false_alarms_come_at_the_stated_rate(few_draws):
    alarms = [
        (spike(rows[rows["hops"] == 3]).p < 0.05, law(rows, "confident_wrong").chosen != NO_PEAK)
        for rows in (simulate_sweeps([2, 3, 6], 80, seed=seed) for seed in range(250))
    ]
    # 99% of samples of 250 at a rate of 5% are within these.
    assert all(4 <= count <= 22 for count in np.sum(alarms, axis=0))


def test_the_power_formula_agrees_with_simulation(few_draws):
    n = questions_needed(0.1, positives=0.3, correlation=0.5)
    found = [spike(simulate_sweeps([1], n, spike=0.1, seed=seed)) for seed in range(100)]
    assert 0.68 < np.mean([e.p < 0.05 for e in found]) < 0.92
    assert np.mean([e.value for e in found]) == pytest.approx(0.1, abs=0.015)


def test_an_unpaired_difference_adds_the_variances():
    found = unpaired_difference(Estimate(0.7, 0.4, 1.0), Estimate(0.5, 0.1, 0.9))
    assert (found.value, found.low, found.high) == pytest.approx((0.2, -0.3, 0.7))


def test_the_correction_finds_planted_overconfidence_at_k_star_only():
    rng, k = np.random.default_rng(0), np.tile([0, 1], 1000)
    rows = pd.DataFrame({"group": np.arange(2000) // 2, "hops": 3, "k": k, "sure": 0.8})
    rows["correct"] = rng.random(2000) < np.where(k == 1, 0.4, 0.8)
    after = corrected(rows, "sure")
    assert (after[k == 0] == 0.8).all() and after[k == 1].to_numpy() == pytest.approx(0.4, abs=0.04)
    errors = [calibration_error(values, rows["correct"]).value for values in (rows["sure"], after)]
    assert errors == pytest.approx([0.2, 0], abs=0.03)
    rows.loc[1, "correct"] ^= True
    assert corrected(rows, "sure")[1] == after[1]


def test_arms_differ_only_in_their_facts():
    pool, passages = make_chains("known", 3), (Passage("Hesby is a port."),)
    for example in pool[:20]:
        controls = control_facts(example, pool)
        arms, true = injection_arms(example, passages, controls), stated(example.hops[0])
        assert [len(arms["gold", k].facts) for k in range(4)] == [0, 1, 2, 3]
        assert arms["gold", 3].facts[-1].endswith(example.gold)
        assert controls["false"].question == example.hops[0].question
        for name, hop in controls.items():
            assert arms[name, 1].text == arms["gold", 1].text.replace(true, stated(hop))
            assert hop.answer not in [own.answer for own in example.hops]
