from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from routed_world import planted_gains

import rag_circuits as rc
from rag_circuits.core.errors import InputError
from rag_circuits.escalation import routers as routing
from rag_circuits.escalation.features import FEATURES
from rag_circuits.escalation.routers import LearnedRouter, out_of_fold
from rag_circuits.escalation.scoring import routing_scores
from rag_circuits.study.measure import question_columns


@pytest.mark.parametrize("signal", [True, False])
def test_a_router_beats_random_only_where_there_is_something_to_learn(signal):
    scores = routing_scores(rows := planted_gains(signal), out_of_fold(rows, ["x"], folds=2)["escalate"])
    assert (scores["over random"].low > 0) == signal and (scores["gap closed"].value > 0.9) == signal


def test_no_router_sees_the_group_or_the_outcome_that_it_is_scored_on(monkeypatch):
    rows, scored = planted_gains(True), []

    class Spy:
        threshold = 0.5

        @classmethod
        def fit(cls, train, *_, **__):
            cls.groups = set(train["group"])
            return cls()

        def score(self, test):
            assert list(test) == ["x"] and not self.groups & set(rows["group"][test.index])
            scored.extend(test.index)
            return np.zeros(len(test))

    monkeypatch.setattr(routing, "LearnedRouter", Spy)
    out_of_fold(rows, ["x"])
    assert sorted(scored) == list(rows.index)
    assert not set(FEATURES) & {*question_columns(rc.Example("a", "Why?")), "f1", "correct", "recall", "gain"}


def test_a_fixed_threshold_changes_the_decisions_and_not_the_scores():
    rows = planted_gains(1, n=60)
    chosen, fixed = (out_of_fold(rows, ["x"], threshold=cut, folds=2) for cut in (None, 1.0))
    assert fixed["score"].equals(chosen["score"])
    assert chosen["escalate"].any() and not fixed["escalate"].any()


def test_a_router_is_not_trained_where_escalation_never_helps():
    with pytest.raises(InputError, match="helped 0 of 300"):
        LearnedRouter.fit(planted_gains(True).assign(gain=0), ["x"])


def test_a_router_opens_as_it_was_saved_and_so_does_format_1(tmp_path):
    (router := LearnedRouter.fit(rows := planted_gains(True), ["x"])).save(tmp_path / "router")
    assert (LearnedRouter.load(tmp_path / "router").score(rows) == router.score(rows)).all()
    old = LearnedRouter.load(Path(__file__).parents[1] / "data/formats/router_v1.safetensors")
    assert old(pd.DataFrame({"x": [0.1, 0.9]})).tolist() == [True, False]


def test_a_budget_goes_to_the_largest_gains():
    top = np.random.default_rng(0).random(600)
    rows = pd.DataFrame(
        {"top_score": top, "group": range(600), "gain": np.where(top < 0.3, 0.6, 0.05 - 0.1 * (top > 0.95))}
    )
    assert LearnedRouter.fit(rows[:400], ["top_score"])(rows[400:]).mean() > 0.9
    chosen = LearnedRouter.fit(rows[:400], ["top_score"], rate=0.3)(rows[400:])
    assert chosen.mean() == pytest.approx(0.3, abs=0.08) and rows["gain"][400:][chosen].mean() > 0.5
    assert not LearnedRouter.fit(rows.assign(gain=rows["gain"] - 0.5), ["top_score"], rate=0.9)(rows)[
        top > 0.4
    ].any()
    with pytest.raises(InputError, match="at most 1"):
        LearnedRouter.fit(rows, ["top_score"], rate=30)
