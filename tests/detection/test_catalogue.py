"""Detectors: what they learn, what they must not see, and what they refuse."""

import json
import subprocess
import sys
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from rag_circuits.core.errors import InputError, RagCircuitsError
from rag_circuits.core.example import Example, Passage
from rag_circuits.core.graph_files import row_graph
from rag_circuits.core.prompt import Region
from rag_circuits.detection.catalogue import BASELINES, fit_detector
from rag_circuits.detection.features import observe
from rag_circuits.detection.graph_transformer import (
    Design,
    GraphTransformer,
    fit_graph_transformer,
    import_dgl,
    to_dgl,
)
from rag_circuits.detection.linear import LinearDetector, fit_linear
from rag_circuits.detection.validation import balanced_halves, cross_validate, planted_rows, transfer
from rag_circuits.models.generation import Response
from rag_circuits.models.prompts import Style, build_prompt
from rag_circuits.study.detection import score_detectors
from rag_circuits.study.results import load_results
from rag_circuits.study.survey import survey
from rag_circuits.tracing.method import Method
from rag_circuits.tracing.structure import SIX

needs_dgl = pytest.mark.skipif(not find_spec("dgl"), reason="DGL has no wheel for this Python")
SMALL = {"design": Design(width=32), "learning_rate": 3e-3, "epochs": 12}
FITS = [
    pytest.param(BASELINES["six metrics"], LinearDetector, id="linear"),
    pytest.param(partial(fit_graph_transformer, epochs=1), GraphTransformer, id="graph", marks=needs_dgl),
]


@pytest.fixture(scope="module")
def planted():
    return planted_rows(240)


@pytest.fixture(scope="module")
def unseen():
    return planted_rows(300, seed=1)


def area(detector, rows):
    return roc_auc_score(rows["correct"], detector(rows))


@needs_dgl
def test_the_transformer_learns_what_the_six_metrics_cannot_see(planted, unseen):
    six = planted[[metric.name for metric in SIX]].to_numpy()
    np.testing.assert_allclose(six[::2], six[1::2])
    assert area(BASELINES["six metrics"](planted), unseen) == pytest.approx(0.5, abs=0.02)
    assert area(fit_graph_transformer(planted, **SMALL), unseen) > 0.95
    blind = SMALL | {"design": Design(width=32, message_passing=False, attention=False), "epochs": 3}
    assert area(fit_graph_transformer(planted, **blind), unseen) == pytest.approx(0.5, abs=0.05)


@needs_dgl
def test_shuffled_labels_score_chance_and_stop_early(planted, unseen):
    rng = np.random.default_rng(0)
    train, test = (rows.assign(correct=rng.permutation(rows["correct"])) for rows in (planted, unseen))
    detector = fit_graph_transformer(train, **SMALL | {"epochs": 60, "patience": 2})
    assert area(detector, test) == pytest.approx(0.5, abs=0.09)
    assert len(detector.losses) == np.argmin(detector.losses) + 3 < 60
    stopped = fit_graph_transformer(train, **SMALL | {"epochs": len(detector.losses) - 2})
    np.testing.assert_array_equal(detector(test), stopped(test))  # it kept the best epoch's weights


@needs_dgl
def test_a_graph_scores_the_same_alone_and_in_a_batch(planted):
    state = torch.random.get_rng_state()
    detector = fit_graph_transformer(planted[:40], epochs=1)
    assert torch.equal(state, torch.random.get_rng_state())
    np.testing.assert_allclose(
        detector(planted[:40])[30:35], [detector(planted[i : i + 1])[0] for i in range(30, 35)], atol=1e-6
    )


@needs_dgl
def test_dgl_features_are_the_papers(planted):
    graph = row_graph(planted.iloc[1])
    both, m = to_dgl(graph), len(graph.edges)
    assert both.edges()[0][:m].tolist() == graph.edges["source"].tolist() == both.edges()[1][m:].tolist()
    np.testing.assert_allclose(both.edata["e"][:m, 0], np.tanh(graph.edges["weight"]))
    degree = np.bincount(graph.edges["target"], minlength=len(graph.nodes))
    np.testing.assert_allclose(both.ndata["x"][:, -4], degree / degree.max())
    assert both.ndata["x"][:, 3].nonzero().flatten().tolist() == graph.prompt.positions(Region.QUESTION)


@needs_dgl
def test_an_empty_graph_is_named(planted):
    rows = planted[:40].to_dict("records")
    rows[7] |= {name: [] for name in rows[7] if name.startswith(("edge_", "node_"))}
    with pytest.raises(InputError, match="answer 7: the graph is empty"):
        fit_graph_transformer(pd.DataFrame(rows))


def test_without_dgl_only_the_transformer_is_refused(monkeypatch):
    code = (
        "import sys; from rag_circuits.detection import catalogue, validation;"
        "import rag_circuits.study.detection;"
        "catalogue.BASELINES['six metrics'](validation.planted_rows(40));"
        "print({'dgl', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
    monkeypatch.setitem(sys.modules, "dgl", None)
    with pytest.raises(RagCircuitsError, match="needs DGL"):
        import_dgl()


@pytest.mark.parametrize(("fit", "kind"), FITS)
def test_bad_training_rows_are_refused(planted, fit, kind):
    rows = planted[:40]
    for bad, cause in [
        (rows[rows["correct"]], "all 20 answers are correct"),
        (rows[:10], "too few examples to train: 5 correct and 5 wrong"),
        (rows[:0], "too few examples"),
        (rows.assign(correct=[None, *rows["correct"][1:]]), "1 rows are not labelled"),
        (rows.assign(view=["layer", "token"] * 20), "differ in view"),
        (rows.drop(columns="max_pr"), "lack these columns: max_pr"),
    ]:
        with pytest.raises(InputError, match=cause):
            fit(bad)


@pytest.mark.parametrize(("fit", "kind"), FITS)
def test_a_saved_detector_scores_the_same_and_refuses_other_settings(planted, tmp_path, fit, kind):
    rows = planted[:60].assign(max_edges=None, dag_l=planted["correct"][:60] + np.arange(60) / 30)
    (detector := fit(rows)).save(path := tmp_path / "detector.safetensors")
    loaded = kind.load(path)
    np.testing.assert_array_equal(loaded(rows), detector(rows))
    assert np.ptp(loaded(rows)) > 0 and len(loaded(rows[:0])) == 0
    assert len(loaded(rows.assign(model="the same weights, in a folder"))) == 60
    with pytest.raises(InputError, match=r"trained for the model planted .* not other"):
        loaded(rows.assign(model="other", revision="2"))
    for name, value in {"graph": "direct", "max_edges": 5, "prompt": "short", "basis": "x"}.items():
        with pytest.raises(InputError, match=f"trained for {name}="):
            loaded(rows.assign(**{name: value}))
    with pytest.raises(InputError, match="detector, not a"):
        (LinearDetector if kind is GraphTransformer else GraphTransformer).load(path)


def test_bad_files_are_refused(tmp_path):
    (tmp_path / "junk").write_text("junk")
    safetensors.numpy.save_file(
        {"a": np.ones(1)}, tmp_path / "new", {"rag_circuits.detector": json.dumps({"version": 99})}
    )
    for name, cause in {"junk": "damaged", "new": "upgrade", "absent": "no such file"}.items():
        with pytest.raises(InputError, match=cause):
            LinearDetector.load(tmp_path / name)


def with_signal(rows, seed):
    rng = np.random.default_rng(seed)
    signal = rng.normal(size=len(rows))
    noise = list(rng.normal(size=(len(rows), 300)))
    return rows.assign(signal=signal, noise=noise, correct=rng.random(len(rows)) < expit(2 * signal - 1))


def test_a_stack_is_calibrated_and_is_not_drowned_by_noise(planted, unseen):
    train, test = with_signal(planted, 0), with_signal(unseen, 1)
    stacked = fit_linear(train, ["signal"], ["noise"])
    assert np.abs(stacked(test) - expit(2 * test["signal"] - 1)).mean() < 0.07
    assert area(stacked, test) > area(fit_linear(train, ["signal", "noise"]), test) + 0.05
    assert np.isfinite(stacked(test.assign(signal=[np.nan, np.inf] * 150))).all()


@pytest.mark.parametrize("protocol", [cross_validate, balanced_halves, partial(transfer, source="a")])
def test_no_group_and_no_label_crosses_a_split(planted, protocol):
    rng, seen = np.random.default_rng(0), []
    rows = planted.assign(group=np.arange(240) // 3, correct=rng.random(240) < 0.3, contains_gold=True)

    def spy(train):
        return lambda test: seen.append((train, test)) or np.full(len(test), 0.5)

    scores = protocol(rows.assign(dataset=np.repeat(["a", "b"], 120)), spy)
    assert sum(len(test) for _, test in seen) == np.isfinite(scores).sum() > 0
    for train, test in seen:
        assert not set(train["group"]) & set(test["group"])
        assert not {"correct", "contains_gold"} & set(test)
        if protocol is balanced_halves:
            assert train["correct"].mean() == rows["correct"][test.index].mean() == 0.5


def test_too_few_answers_are_reported_and_a_broken_scorer_is_not(planted):
    found = score_detectors(planted[:6], {"six": BASELINES["six metrics"]}, ["folds", "halves"])
    assert found["score"].isna().all() and found["refused"].str.contains("too few").all()
    with pytest.raises(InputError, match="probability from 0 to 1"):
        score_detectors(planted, {"odd": lambda train: lambda rows: np.full(len(rows), 7)})


@torch.no_grad()
def test_signals_equal_those_of_the_hugging_face_model(tiny_chat):
    example = Example(
        "1", "Which river?", (Passage("Tarnwick is on the Dessel."),), "So. Answer: Dessel river"
    )
    prompt = build_prompt(tiny_chat.tokenizer, example, Style(prompt="reasoning"))
    _, found = observe(tiny_chat, Response(prompt), Style(prompt="reasoning"), Method())
    start, final = prompt.positions(Region.ANSWER)[0], list(prompt.final)
    logits, cache = tiny_chat.bridge.run_with_cache(torch.tensor([prompt.ids]))
    assert found["answer_log_prob"] == pytest.approx(
        float(sum(logits[0, t - 1].log_softmax(-1)[prompt.ids[t]] for t in final)), abs=1e-3
    )
    np.testing.assert_allclose(found["hidden"], cache["blocks.0.hook_out"][0, final].mean(0), atol=1e-4)
    pattern = cache["blocks.1.attn.hook_pattern"][0]
    means = [
        (pattern[:, t, :start].mean(-1), pattern[:, t, start : t + 1].mean(-1))
        for t in range(start, len(prompt))
    ]
    np.testing.assert_allclose(found["lookback"][4:], np.mean([a / (a + b) for a, b in means], 0), atol=1e-4)
    assert (found["answer_overlap"], found["answer_in_question"]) == (0.5, 0.5)
    ask = "Is your answer correct, given the passages? Reply Yes or No."
    turn = f"<|im_end|>\n<|im_start|>user\n{ask}<|im_end|>\n"
    ids = [*prompt.ids, *tiny_chat.tokenizer.encode(turn + "<|im_start|>assistant\n")]
    yes, no = tiny_chat.hf(torch.tensor([ids])).logits[
        0, -1, tiny_chat.tokenizer.convert_tokens_to_ids(["Yes", "No"])
    ]
    assert found["self_judge"] == pytest.approx(float(yes - no), abs=1e-3)


def test_every_detector_trains_on_a_real_survey(tiny_chat, tmp_path):
    passages = (Passage("Tarnwick is on the Dessel."),)
    examples = [
        Example(str(n), f"River {n}?", passages, ["Dessel", "Aul"][n % 2], "Dessel", system="Hi")
        for n in range(20)
    ]
    rows = survey(tiny_chat, examples, Style(), Method(max_edges=30))
    fit_detector(rows).save(tmp_path / "ours")
    assert area(LinearDetector.load(tmp_path / "ours"), rows) == 1
    assert all(len(fit(rows)(rows)) == 20 for fit in BASELINES.values())
    with pytest.raises(InputError, match="max_edges=30, not 40"):
        fit_detector(rows)(survey(tiny_chat, examples[:1], Style(), Method(max_edges=40)))


@needs_dgl
def test_a_transformer_on_tokens_scores_the_same_after_saving(tmp_path):
    rows = load_results("", "structure_hotpotqa").dropna(subset="correct")[:60]
    detector = fit_graph_transformer(rows, Design(width=8, layers=1), by_token=True, epochs=1)
    detector.save(tmp_path / "d.safetensors")
    scores = GraphTransformer.load(tmp_path / "d.safetensors")(rows[:3])
    assert scores == pytest.approx(detector(rows[:3]))
    assert scores != pytest.approx(replace(detector, by_token=False)(rows[:3]))
