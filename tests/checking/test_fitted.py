"""Features for risk, detectors, labels and repairs."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import rag_circuits as rc
from rag_circuits.checking.risk import RiskDetector
from rag_circuits.checking.risk_features import RISK_VIEWS, risk_features
from rag_circuits.core.credit import answer_sentences
from rag_circuits.core.errors import InputError
from rag_circuits.core.example import Example, Passage
from rag_circuits.core.findings import ON_BY_DEFAULT, REPAIRS, Attempt
from rag_circuits.core.prompt import Region
from rag_circuits.diagnosis.repair import choose
from rag_circuits.models.forward import record_prompt
from rag_circuits.models.prompts import build_prompt
from rag_circuits.models.recording import response_tape
from rag_circuits.report.detection import repair_table
from rag_circuits.retrieval.corpus import Corpus
from rag_circuits.retrieval.search import BM25Retriever
from rag_circuits.study.results import load_results
from rag_circuits.tracing.backward import backward
from rag_circuits.tracing.bases import Neurons
from rag_circuits.tracing.signals import token_signals
from rag_circuits.tracing.targets import make_target

PASSAGES = (Passage("Hesby is a port on the river Aul."), Passage("Tarnwick stands on the river Dessel."))
EXAMPLE = Example(
    "1", "Which river is Tarnwick on?", PASSAGES, " It is the Dessel. It floods.\n\nIt is wide."
)
STORED = Path(__file__).parents[1] / "data/formats/risk_v1.safetensors"
SETTING = {"model": "m", "revision": "r", "prompt": "short", "writer": "logged", "language": "English"}
SETTING |= {"attention": "plain", "passages": "some", "answer_tokens": 20, "prompt_tokens": 200}


def read_features(model, prompt, near=None):
    signals = token_signals(response_tape(model, prompt, near), prompt, every_layer=True)
    return risk_features(prompt, signals, [0.5] * (1 + len(answer_sentences(prompt))))


def test_features_do_not_depend_on_what_was_shared(tiny_chat):
    prompt, other = (
        build_prompt(tiny_chat.tokenizer, replace(EXAMPLE, answer=a)) for a in (EXAMPLE.answer, "Aul")
    )
    alone = read_features(tiny_chat, prompt)
    assert set(alone) == {name for view in RISK_VIEWS.values() for name in view} and len(alone["gain"]) == 4
    for near in (record_prompt(tiny_chat.network, prompt), response_tape(tiny_chat, other)):
        for name, values in read_features(tiny_chat, prompt, near).items():
            np.testing.assert_allclose(values, alone[name], atol=2e-3, rtol=1e-3, err_msg=name)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_a_long_answer_is_read_in_chunks_with_the_models_own_probabilities(tiny_chat):
    answer = " ".join(f"The river floods in year {n}." for n in range(70))
    prompt = build_prompt(tiny_chat.tokenizer, replace(EXAMPLE, answer=answer))
    span = prompt.positions(Region.ANSWER)
    with LargestTensor() as largest:
        found = token_signals(response_tape(tiny_chat, prompt), prompt)
    assert len(span) > 512 and largest.size <= 256 * len(tiny_chat.tokenizer)
    passages = prompt.positions(Region.PASSAGE)
    cut = range(passages[0], passages[-1] + 1)
    ids, some = torch.tensor(prompt.ids), torch.arange(0, len(span), 37)
    with torch.no_grad():
        read, alone = (
            tiny_chat.hf(own[None], logits_to_keep=some + len(own) - len(span) - 1).logits[0].log_softmax(-1)
            for own in (ids, torch.tensor(np.delete(prompt.ids, cut)))
        )
    chosen = range(len(some)), ids[span][some]
    expected = {"log_prob": read[chosen], "log_prob_alone": alone[chosen]}
    expected |= {"entropy": -(read.exp() * read).sum(-1), "divergence": (read.exp() * (read - alone)).sum(-1)}
    for name, values in expected.items():
        np.testing.assert_allclose(found[name][some], values, atol=1e-3, err_msg=name)


def test_words_are_near_within_two_adjacent_sentences_and_the_question(tiny_chat):
    passages = (Passage("Hesby has mills. Boats sail there. Wool sells well. Hesby has bells."),)
    answer = "Mills, boats, Tarnwick. Mills, wool. Hesby, wool, bells, geese. Geese. It is."
    prompt = build_prompt(tiny_chat.tokenizer, replace(EXAMPLE, passages=passages, answer=answer))
    assert read_features(tiny_chat, prompt)["nearest"][1:].tolist() == [1, 0.5, 0.75, 0, 1]


def test_the_short_backward_pass_gives_the_whole_ones_flow(tiny_chat):
    prompt = build_prompt(tiny_chat.tokenizer, EXAMPLE)
    tape, span, flows = record_prompt(tiny_chat.network, prompt), prompt.positions(Region.ANSWER), []
    before = [t - 1 for t in span]
    target = make_target(tape, before, [prompt.ids[t] for t in span], [1.0] * len(span), rivals=100)
    backward(tape, target, Neurons, watch=[lambda layer: flows.insert(0, layer.flow)], flow=True)
    whole = np.stack([flow[before][:, prompt.positions(Region.PASSAGE)].sum(1) for flow in flows], 1)
    np.testing.assert_allclose(
        token_signals(response_tape(tiny_chat, prompt), prompt, every_layer=True)["routes"][..., 0],
        whole,
        atol=1e-3,
    )


def random_features():
    draw = np.random.default_rng(0)
    features = {
        name: draw.normal(size=4) for view in RISK_VIEWS.values() for name in view if name != "checker"
    }
    features |= {"checker": np.full(4, 0.5)}
    features |= {name: draw.normal(size=(4, 3)) for name in ("routes", "attention", "hidden")}
    features["gain"][1:] += 3 * (draw.random(3) > 0.2)
    return features


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"revision": "x"}, "not m"),
        ({"prompt": "logged"}, "prompt: logged"),
        ({"answer_tokens": 900}, "900, not 20"),
    ],
)
def test_outside_its_range_a_risk_is_a_rank(change, reason):
    detector = RiskDetector.load(STORED)
    inside = detector(random_features(), SETTING)
    outside = detector(random_features() | {"hidden": np.zeros((4, 9))}, SETTING | change)
    assert inside.calibrated and inside.sentences_calibrated and "that it is unsupported" in str(inside)
    assert reason in outside.outside and not outside.sentences_calibrated and "uncalibrated" in str(outside)


def test_a_stored_detector_scores_as_it_did(tmp_path):
    features = random_features()
    assert RiskDetector.load(STORED)(features, SETTING).score == pytest.approx(0.9978, abs=1e-4)
    damaged = tmp_path / "d.safetensors"
    damaged.write_bytes(STORED.read_bytes()[:-9])
    with pytest.raises(InputError, match="damaged"):
        RiskDetector.load(damaged)


def test_a_stored_detector_needs_every_answer_traced(tiny_chat):
    with pytest.raises(InputError, match="needs --trace all"):
        rc.Explainer(tiny_chat, detector=STORED, trace="flagged")


def test_a_repair_must_be_allowed_and_clearly_less_risky():
    attempts = [Attempt("control", "a", 0.55), Attempt("drop", "b", 0.4), Attempt("escalate", "c", None)]
    assert choose("first", 0.6, attempts, ["control", "drop", "escalate"]).answer == "b"
    assert choose("first", 0.6, attempts, ["control", "escalate"]).method is None
    assert choose("I don't know.", 0.1, attempts, ["drop"], refused=True).method == "drop"
    unnamed = choose("first", 0.6, attempts)
    assert unnamed.method is None and "off by default" in unnamed.attempts[1].note


def test_an_escalated_answer_is_kept_unless_another_is_clearly_safer():
    attempts = [Attempt("drop", "b", 0.85), Attempt("escalate", "c", 0.9)]
    assert [choose("first", 0.1, attempts, allowed).answer for allowed in (ON_BY_DEFAULT, REPAIRS)] == [
        "c",
        "c",
    ]
    assert choose("first", 0.1, [replace(attempts[0], risk=0.2), attempts[1]], REPAIRS).answer == "b"


def test_the_default_repair_is_the_policy_that_did_best():
    rows = load_results("", "repair_*")
    for name in REPAIRS:
        rows[f"{name} chosen"] = rows[f"{name} right"].where(rows[f"{name} risk"] <= rows["risk"] - 0.1)
    policies = [f"{name} {policy}" for name in REPAIRS for policy in ("right", "chosen")]
    table = repair_table(rows, policies, policies).set_index("repair")
    assert table["N"].min() >= 150 and [(table["fixed"] - table["broken"]).idxmax()] == [
        f"{name} right" for name in ON_BY_DEFAULT
    ]


def test_repairs_ask_what_they_say_and_never_see_the_gold_answer(tiny_chat, empty_cache):
    corpus = BM25Retriever(Corpus(["Tarnwick has a river and a mill.", "Which river is it on?"]))
    why = rc.explain(tiny_chat, EXAMPLE.question, PASSAGES, answer="Aul", gold="Dessel")
    found, blamed = why.repair(corpus=corpus), int(np.argmax([p.share for p in why.passages]))
    asked = [
        {"passages": PASSAGES, "control": rc.Control()},
        {"passages": [PASSAGES[1 - blamed]]},
        {"passages": corpus.search(EXAMPLE.question, 2).passages},
    ]
    assert [a.answer for a in found.attempts] == [
        rc.explain(tiny_chat, EXAMPLE.question, **a).answer for a in asked
    ]
    lucky = rc.explain(tiny_chat, EXAMPLE.question, PASSAGES, answer="Aul", gold=found.attempts[1].answer)
    again = lucky.repair(corpus=corpus)
    assert again.attempts[1].correct and (again.answer, again.method) == (found.answer, found.method)
    assert "no corpus" in why.repair().attempts[2].note
    with pytest.raises(InputError, match="needs a corpus"):
        why.repair(methods="escalate")
