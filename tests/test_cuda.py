"""On a GPU, everything gives what it gives on the processor. Skipped where there is none."""

import pytest
import torch
from tiny_models import (
    FAMILIES,
    LONG,
    answered,
    assert_close,
    dense,
    pair,
    random_hf,
    random_ids,
    random_transcoders,
)

import rag_circuits as rc
from rag_circuits.core.example import Example, Passage
from rag_circuits.models.chat import LocalChat, Query, Request
from rag_circuits.models.loading import load_model
from rag_circuits.models.prompts import Style
from rag_circuits.study.blame import measure_blame
from rag_circuits.tracing.interventions import intervene
from rag_circuits.tracing.method import Method
from rag_circuits.tracing.trace import trace
from rag_circuits.transcoders.fit import evaluate_transcoders
from rag_circuits.transcoders.training import train_transcoders

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
PROMPT = answered(random_ids(LONG))
SETTINGS = [
    {"graph": "flow"},
    {"graph": "flow", "view": "token", "target": "answer", "pass_back": True},
    {"graph": "direct"},
    {"graph": "direct", "view": "token"},
    {"graph": "feature", "view": "unit"},
    {"graph": "feature", "view": "unit", "target": "next", "selection": "influence"},
]


def traced(model, basis, settings):
    transcoders = random_transcoders(model, skip=True)[1] if basis == "transcoders" else None
    method = Method(basis=basis, nodes=12, max_edges=None, **settings)
    return trace(model, PROMPT, method, transcoders=transcoders)


@pytest.mark.parametrize("basis", ["neurons", "transcoders"])
@pytest.mark.parametrize("family", FAMILIES)
def test_graphs_equal_the_processors(family, basis):
    on_cpu, on_gpu = pair(family)[1], load_model(random_hf(family), device="cuda")
    for settings in SETTINGS:
        expected, actual = traced(on_cpu, basis, settings), traced(on_gpu, basis, settings)
        assert_close(actual.credit.tokens, expected.credit.tokens)
        assert_close(dense(actual.unpruned), dense(expected.unpruned))


@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_nearly_conserves(family):
    model = load_model(random_hf(family), device="cuda", dtype="bfloat16")
    for settings in SETTINGS:
        credit = traced(model, "neurons", settings).credit
        assert abs(credit.tokens.sum() - credit.target) < 0.05 * abs(credit.tokens).sum()


def test_interventions_equal_the_processors():
    on_cpu, on_gpu = pair("llama")[1], load_model(random_hf("llama"), device="cuda")
    graph = trace(on_cpu, PROMPT).graph
    assert_close(
        intervene(on_gpu, graph, edges=graph.edges).cpu(), intervene(on_cpu, graph, edges=graph.edges)
    )


@pytest.mark.parametrize("prompt", ["short", "reasoning"])
def test_answers_and_removals_equal_the_processors(tiny_chat_folder, tiny_chat, prompt):
    passages = (Passage("Hesby is on the Aul."), Passage("Tarnwick is on the Dessel."))
    examples = [Example(str(n), "Which river? " * n, passages, gold="Dessel") for n in (1, 5)]
    style = Style(prompt=prompt, reasoning_tokens=5, answer_tokens=4)
    on_gpu = load_model(tiny_chat_folder, device="cuda", dtype="float32")
    expected, actual = (measure_blame(model, examples, style, Method()) for model in (tiny_chat, on_gpu))
    assert list(actual["answer_hash"]) == list(expected["answer_hash"])
    for column in ("share", "attention", "drop"):
        assert_close(list(actual[column]), list(expected[column]), 1e-3)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_transcoders_train(tmp_path, dtype):
    model = load_model(random_hf("llama"), device="cuda", dtype=dtype)
    transcoders = train_transcoders(
        model, (random_ids(LONG, seed) for seed in range(1, 999)), tmp_path, tokens=30_000
    )
    assert evaluate_transcoders(model, transcoders, [random_ids(LONG)]).layers["explained"].min() > 0.1


def test_chat_replies_and_an_answers_sources_agree_with_the_processor(tiny_chat, tiny_chat_folder):
    messages = Query("Which river?", (Passage("It is on the Dessel."),)).messages
    requests = [Request(messages, temperature=t, choices=("1",), tokens=4, marker="Short:") for t in (0, 1)]
    found = []
    for model in (tiny_chat, load_model(tiny_chat_folder, device="cuda", dtype="float32")):
        why = rc.explain(model, "Which river?", ["It is on the Dessel."], answer="The Dessel. It is wide.")
        found.append(({n: reply.text for n, reply in LocalChat(model).complete(requests)}, why.sources))
    (replies, sources), (on_gpu, gpu_sources) = found
    assert replies == on_gpu and gpu_sources.sentences == pytest.approx(sources.sentences, abs=1e-3)
    assert gpu_sources.tokens == pytest.approx(sources.tokens, abs=2e-3)
