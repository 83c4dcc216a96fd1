import math
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fake_chat import RuleChat, WordEncoder
from sklearn.ensemble import GradientBoostingClassifier

import rag_circuits as rc
from rag_circuits.core.errors import InputError
from rag_circuits.escalation import routers as routing
from rag_circuits.escalation import routers as trees
from rag_circuits.escalation.pipeline import choose_routes
from rag_circuits.escalation.routers import (
    FEATURES,
    LearnedRouter,
    out_of_fold,
    question_features,
    routing_scores,
)
from rag_circuits.retrieval import search as dense
from rag_circuits.study.measure import question_columns


def planted(signal, n=300):
    rng = np.random.default_rng(0)
    x, luck = rng.random(n), rng.random(n)
    gain = np.where((x if signal else luck) < 0.4, 0.5, -0.3)
    return pd.DataFrame({"dataset": "a", "group": np.arange(n) // 2, "x": x, "f1": 0.4, "gain": gain})


def test_our_arrays_predict_as_scikit_learn_does(monkeypatch):
    made = []
    monkeypatch.setattr(
        trees,
        "GradientBoostingClassifier",
        lambda **o: made.append(GradientBoostingClassifier(**o)) or made[0],
    )
    x = np.random.default_rng(0).normal(size=(200, 5))
    fitted = trees.fit_trees(x[:100], x[:100, 0] * x[:100, 1] > 0.2)
    assert trees.predict_trees(fitted, x) == pytest.approx(made[0].predict_proba(x)[:, 1])


@pytest.mark.parametrize("signal", [True, False])
def test_a_router_beats_random_only_where_there_is_something_to_learn(signal):
    scores = routing_scores(rows := planted(signal), out_of_fold(rows, ["x"], folds=2)["escalate"])
    assert (scores["over random"].low > 0) == signal and (scores["gap closed"].value > 0.9) == signal


def test_no_router_sees_the_group_or_the_outcome_that_it_is_scored_on(monkeypatch):
    rows, scored = planted(True), []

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
    rows = planted(1, n=60)
    chosen, fixed = (out_of_fold(rows, ["x"], threshold=cut, folds=2) for cut in (None, 1.0))
    assert fixed["score"].equals(chosen["score"])
    assert chosen["escalate"].any() and not fixed["escalate"].any()


def test_scores_are_macro_averages():
    rows = pd.DataFrame({"dataset": ["a"] * 30 + ["b"] * 10, "group": range(40), "f1": 0.2, "gain": 0.4})
    scores = routing_scores(rows, rows["dataset"] == "b")
    assert (scores["escalated"], scores["F1"].value, scores["gap closed"].value) == pytest.approx(
        (0.5, 0.4, 0.5)
    )


def test_no_gap_is_undefined_with_its_reason():
    closed = routing_scores(planted(True).assign(gain=-0.1), 1)["gap closed"]
    assert math.isnan(closed.value) and "no gap" in str(closed)
    with pytest.raises(InputError, match="helped 0 of 300"):
        LearnedRouter.fit(planted(True).assign(gain=0), ["x"])


def test_a_router_opens_as_it_was_saved_and_so_does_format_1(tmp_path):
    (router := LearnedRouter.fit(rows := planted(True), ["x"])).save(tmp_path / "router")
    assert (LearnedRouter.load(tmp_path / "router").score(rows) == router.score(rows)).all()
    old = LearnedRouter.load(Path(__file__).parents[1] / "data/formats/router_v1.safetensors")
    assert old(pd.DataFrame({"x": [0.1, 0.9]})).tolist() == [True, False]


def test_the_two_added_policies():
    questions = ["Who is older, Ann or Bo?", "Where was the author of Salt born?", "Where is Hesby?"]
    rows = pd.DataFrame(map(question_features, questions)).assign(passage_coverage=[1, 0, 0])
    routes = choose_routes(rows, [True, True, False], suppress_comparisons=True, all_or_nothing=True)
    assert routes.tolist() == ["vanilla", "escalated", "closed"]


@pytest.fixture
def world(monkeypatch, empty_cache):
    "A reader that is right whenever it has the author's passage, which only the graph finds from a book."
    monkeypatch.setattr(dense, "Embedder", lambda name: WordEncoder())
    passages, examples = [], []
    for n in range(20):
        passages += [
            rc.Passage(f"Its author is Writer{n}.", f"Book{n}"),
            rc.Passage(f"Home: town{n}.", f"Writer{n}"),
        ]
        examples += [rc.Example(f"a{n}", f"where is the author of Book{n} from?", gold=f"town{n}")]
        examples += [rc.Example(f"b{n}", f"home of Writer{n}?", gold=f"town{n}")]

    def read(request):
        text = request.messages[-1][1]
        if "simpler question" in text:
            return "Home of " + re.search(r"Writer\d+", request.messages[3][1])[0]
        n = re.findall(r"\d+", text)[-1]
        return f"So.\nShort answer: {f'town{n}' if f'town{n}.' in text else 'nowhere'}"

    return RuleChat(read), passages, examples


@pytest.mark.parametrize("escalation", ["direct", "cascade"])
def test_a_fitted_pipeline_escalates_the_questions_that_need_it(world, escalation):
    chat, passages, examples = world
    pipeline = rc.Pipeline(chat, passages, escalation=escalation, signals={})
    pipeline.fit(examples[:-2])
    hard, easy = (pipeline.answer(example.question) for example in examples[-2:])
    assert (hard.route, hard.answer, easy.route, easy.answer) == (escalation, "town19", "vanilla", "town19")
    assert bool(hard.paths) == (escalation == "direct")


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


def test_a_pipeline_stays_within_its_budget(world):
    chat, passages, examples = world
    pipeline = rc.Pipeline(chat, passages, router=lambda rows: [True], rate=0.25, signals={})
    routes = [pipeline.answer(example.question).route for example in examples[:8]]
    assert routes == ["direct", "vanilla", "vanilla", "vanilla"] * 2
