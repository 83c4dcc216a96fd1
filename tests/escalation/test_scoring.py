import math

import numpy as np
import pandas as pd
import pytest
from routed_world import planted_gains

from rag_circuits.core.errors import InputError
from rag_circuits.escalation.scoring import (
    escalate_highest,
    gap_curve,
    macro_weights,
    rate_table,
    routing_scores,
)


def test_scores_are_macro_averages():
    rows = pd.DataFrame({"dataset": ["a"] * 30 + ["b"] * 10, "group": range(40), "f1": 0.2, "gain": 0.4})
    scores = routing_scores(rows, rows["dataset"] == "b")
    assert (scores["escalated"], scores["F1"].value, scores["gap closed"].value) == pytest.approx(
        (0.5, 0.4, 0.5)
    )


def test_no_gap_is_undefined_with_its_reason():
    closed = routing_scores(planted_gains(True).assign(gain=-0.1), 1)["gap closed"]
    assert math.isnan(closed.value) and "no gap" in str(closed)


@pytest.mark.parametrize("rate", [0, 0.13, 0.72, 1])
def test_the_highest_scores_fill_a_rate_exactly_despite_ties_and_uneven_data_sets(rate):
    rows = pd.DataFrame({"dataset": ["a"] * 30 + ["b"] * 10}, index=range(100, 140))
    scores = np.random.default_rng(0).integers(6, size=40)
    chosen = escalate_highest(rows, scores, rate)
    assert macro_weights(rows) @ chosen == pytest.approx(rate, abs=1e-5)

    by_score = pd.Series(chosen).groupby(scores)
    assert (by_score.nunique() == 1).all()
    assert by_score.first().is_monotonic_increasing
    assert by_score.first().between(0, 1, inclusive="neither").sum() <= 1


def test_a_perfect_ranking_closes_the_whole_gap_and_equal_scores_are_random_routing():
    rows = planted_gains(True)
    share_helped = (rows["gain"] > 0).mean()
    never, best, always = gap_curve(rows, -rows["x"], [0, share_helped, 1])
    assert (never.value, best.value) == pytest.approx((0, 1))
    assert always.value == pytest.approx(rows["gain"].sum() / rows["gain"].clip(lower=0).sum())

    [random] = gap_curve(rows, 0, [0.72])
    assert random.value == pytest.approx(0.72 * always.value)


@pytest.mark.parametrize("signal", [True, False])
def test_a_ranking_leads_the_baselines_only_where_it_has_a_signal(signal):
    rows = planted_gains(signal)
    partly, wholly = rate_table(rows, -rows["x"], [0.4, 1]).to_dict("records")
    assert (partly["lead over random"].low > 0) == signal
    assert (partly["lead over always"].low > 0.3) == signal
    assert partly["lead over random"].value == pytest.approx(partly["router"].value - partly["random"].value)
    assert wholly["lead over always"].value == wholly["lead over random"].value == 0


@pytest.mark.parametrize(("scores", "rate", "message"), [(0, 72, "from 0 to 1"), (np.nan, 0.5, "no score")])
def test_a_bad_rate_or_a_missing_score_is_refused(scores, rate, message):
    with pytest.raises(InputError, match=message):
        escalate_highest(planted_gains(True), scores, rate)
