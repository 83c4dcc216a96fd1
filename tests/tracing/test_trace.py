"""`trace` as a whole: every method, the named recipes, refusals, memory and a real model."""

import weakref
from collections import Counter
from dataclasses import replace
from itertools import product

import networkx as nx
import numpy as np
import pytest
import torch
from tiny_models import (
    LONG,
    answered,
    assert_close,
    centred_logits,
    labelled,
    pair,
    random_hf,
    random_ids,
    random_transcoders,
    span_value,
)
from torch.utils._python_dispatch import TorchDispatchMode

from rag_circuits.core.credit import shares_by_row
from rag_circuits.core.errors import InputError, ModelError
from rag_circuits.core.example import Example, Passage
from rag_circuits.core.graph import NodeKind
from rag_circuits.core.graph_files import load_graph, save_graph
from rag_circuits.core.prompt import Region
from rag_circuits.core.pruning import merge, prune, prune_by_influence
from rag_circuits.models.forward import record
from rag_circuits.models.generation import Response
from rag_circuits.models.loading import load_model
from rag_circuits.models.prompts import build_prompt
from rag_circuits.report.exports import export_graph
from rag_circuits.tracing.backward import backward
from rag_circuits.tracing.bases import Neurons, transcoder_basis
from rag_circuits.tracing.direct import DirectGraph
from rag_circuits.tracing.feature import feature_graph_by_influence
from rag_circuits.tracing.flow import FlowGraph
from rag_circuits.tracing.method import Method
from rag_circuits.tracing.structure import graph_metrics
from rag_circuits.tracing.targets import next_target, span_target
from rag_circuits.tracing.trace import finish_graph, trace

EXAMPLE = Example(
    "river",
    "Which river?",
    (Passage("Hesby: the Aul."), Passage("Tarnwick: Dessel.")),
    "the Aul",
    system="Be brief.",
)
GRAPHS = [
    *({"graph": g, "view": v} for g, v in product(["flow", "direct"], ["layer", "token"])),
    *({"graph": "feature", "view": v} for v in ["layer", "token", "unit"]),
    {"graph": "feature", "selection": "influence", "drop_errors": True, "reverse": True},
]
TARGETS = [
    *({"target": t} for t in ["grounded", "answer", "contrast", "next"]),
    {"target": "response", "pass_back": True},
]


def name(settings):
    return "-".join(map(str, settings.values()))


def coders(model, basis, **options):
    return random_transcoders(model, **options)[1] if basis == "transcoders" else None


@pytest.mark.parametrize("basis", ["neurons", "transcoders"])
@pytest.mark.parametrize("target", TARGETS, ids=name)
@pytest.mark.parametrize("kind", GRAPHS, ids=name)
def test_every_method_gives_a_sound_graph(tiny_chat, tmp_path, kind, target, basis):
    method, prompt = (
        Method(basis=basis, nodes=24, max_edges=60, **kind, **target),
        build_prompt(tiny_chat.tokenizer, EXAMPLE),
    )
    found = trace(
        tiny_chat, prompt, method, transcoders=coders(tiny_chat, basis, skip=True), gold="the Dessel"
    )
    assert found.credit.gap < 1e-4
    for graph in (found.unpruned, found.graph):
        pairs = graph.edges[["source", "target"]].tolist()
        assert len(set(pairs)) == len(pairs) > 0
        assert nx.is_directed_acyclic_graph(nx.DiGraph(pairs))
        assert np.isfinite(graph.edges["weight"]).all()
    graph = found.graph
    cause, effect = (
        graph.nodes[graph.edges[end]] for end in ("source", "target")[:: -1 if method.reverse else 1]
    )
    assert (cause["position"] <= effect["position"]).all()
    assert method.view == "token" or (cause["layer"] < effect["layer"]).all()
    assert set(np.ravel(pairs)) == set(range(len(graph.nodes)))
    assert (~graph.edges["residual"]).sum() <= 60
    assert np.isfinite(graph_metrics(graph)["dag_l"])
    for suffix in (".json", ".graphml"):
        export_graph(graph, tmp_path / f"graph{suffix}")
    assert nx.read_graphml(tmp_path / "graph.graphml").number_of_edges() == len(pairs)
    save_graph(found.unpruned, tmp_path / "graph.safetensors")
    again = finish_graph(load_graph(tmp_path / "graph.safetensors"), method)
    assert (labelled(again), again.info, again.prompt) == (labelled(graph), graph.info, prompt)


def test_the_value_of_each_target(tiny_chat):
    prompt = build_prompt(tiny_chat.tokenizer, EXAMPLE)
    ids, (the, aul, *_) = list(prompt.ids), prompt.final
    prompt, logits = replace(prompt, final=prompt.final[1:]), centred_logits(tiny_chat.hf, ids)

    def value(target="response", **options):
        return pytest.approx(
            trace(tiny_chat, prompt, Method(target=target), **options).credit.tokens.sum(), abs=1e-4
        )

    assert span_value(tiny_chat.hf, ids, range(the, len(ids))) == value()
    assert span_value(tiny_chat.hf, ids, range(aul, len(ids))) == value("answer")
    assert span_value(tiny_chat.hf, ids, [3, 9]) == value(span=[3, 9])
    assert span_value(tiny_chat.hf, ids, [3, 9]) == value(span=np.array([3, 9]))
    [river] = tiny_chat.tokenizer.encode(" river")
    assert float(logits[the, ids[aul]] - logits[the, river]) == value("contrast", gold="river")
    top = logits[-1].softmax(-1).topk(10)
    assert float(top.values @ logits[-1, top.indices]) == value("next")


def test_the_next_target_stops_at_enough_probability():
    hf = random_hf("llama")
    hf.lm_head.weight.data *= 6
    ids = random_ids(20)
    weights = next_target(record(load_model(hf).network, ids)).weights
    assert 1 < len(weights) < 10
    assert weights[:-1].sum() < 0.95 <= weights.sum()
    assert_close(weights, centred_logits(hf, ids)[-1].softmax(-1).topk(len(weights)).values)


@pytest.mark.parametrize("basis", ["neurons", "transcoders"])
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_direct_is_the_sum_of_feature_edges_times_their_targets_effects(family, basis):
    model, prompt, effects = pair(family)[1], answered(random_ids(8), response=2), {}
    options = {"transcoders": coders(model, basis, skip=True, jump=True)}
    method = Method(
        basis=basis, graph="feature", view="unit", target="response", nodes=1000, max_edges=10, share=0.1
    )

    def watch(found):
        effects[found.layer] = found.effects.clone().numpy()

    units = trace(model, prompt, method, watch=[watch], **options).unpruned
    into, edges = units.nodes[units.edges["target"]], units.edges.copy()
    unit = into["kind"] == NodeKind.UNIT
    effect = np.stack([effects[layer] for layer in sorted(effects)])
    edges["weight"][unit] *= effect[into["layer"][unit], into["position"][unit], into["index"][unit]]
    for view in ("layer", "token"):
        direct = trace(model, prompt, replace(method, graph="direct", view=view, max_edges=None), **options)
        ours, summed = labelled(direct.unpruned), labelled(merge(replace(units, edges=edges), view))
        keys = [key for key in ours | summed if key[0][1] > 0]  # `feature` has no units at the sink
        assert_close([ours.get(key, 0) for key in keys], [summed.get(key, 0) for key in keys])


@pytest.mark.parametrize("view", ["layer", "token"])
def test_fewer_nodes_give_a_part_of_the_direct_graph(view):
    model, prompt = pair("gemma2")[1], answered(random_ids(80))
    few, full = (
        labelled(trace(model, prompt, Method(graph="direct", view=view, nodes=n, max_edges=None)).unpruned)
        for n in (9, 999)
    )
    targets = {target for _, target in few}
    assert 9 <= len(targets) <= 9 + 6
    assert few.keys() == {key for key in full if key[1] in targets}
    assert_close(list(few.values()), [full[key] for key in few])


def test_the_sweep_gives_the_same_edges_in_many_small_rounds(monkeypatch):
    model, prompt = pair("gemma2")[1], answered(random_ids(LONG))
    method = Method(graph="direct", nodes=40, max_edges=None)
    whole = labelled(trace(model, prompt, method).unpruned)
    monkeypatch.setattr("rag_circuits.tracing.direct._GROUP_BYTES", 6e4)
    monkeypatch.setattr("rag_circuits.tracing.direct._ROUND_BYTES", 1e5)
    parts = labelled(trace(model, prompt, method).unpruned)
    assert parts.keys() == whole.keys()
    assert_close([parts[key] for key in whole], list(whole.values()))


@pytest.mark.parametrize("view", ["layer", "token"])
@pytest.mark.parametrize("kind", ["flow", "direct"])
@pytest.mark.parametrize("family", ["llama", "gemma2"])  # in a sliding window, a strip may not see the sink
def test_pruning_the_heaviest_edges_equals_pruning_them_all(family, kind, view):
    tape = record(pair(family)[1].network, random_ids(LONG))
    target = span_target(tape, range(LONG - 6, LONG))

    def build(limit):
        if kind == "flow":
            flow = FlowGraph(tape, target, limit, view)
            backward(tape, target, Neurons, watch=[flow.add_layer], watch_flow=[flow.add_strip])
            return flow.graph()
        backward(tape, target, Neurons, watch=[direct := DirectGraph(tape, target, Neurons, limit)])
        return direct.graph(view, 50)

    full, held = build(None), build(100)
    assert (~held.edges["residual"]).sum() == 100 < len(full.edges)
    for share, cap in [(0.05, None), (0.3, 100), (0.99, 100), (1.0, 7)]:
        expected, ours = (prune(graph, share=share, max_edges=cap) for graph in (full, held))
        assert labelled(ours) == labelled(expected)
        assert ours.info["kept_share"] == pytest.approx(expected.info["kept_share"], rel=1e-5)
    with pytest.raises(InputError, match="100 heaviest"):
        prune(held, share=0.999, max_edges=101)


def test_the_released_recipe():
    (hf, model), prompt = pair("llama"), answered(random_ids(90), response=40)
    transcoders = random_transcoders(model)[1]
    found = trace(model, prompt, Method.named("released"), transcoders=transcoders)

    ids = [i for i, region in zip(prompt.ids, prompt.regions, strict=True) if region != Region.PASSAGE]
    assert list(found.graph.prompt.ids) == ids
    assert [ids[t] for t in found.graph.prompt.final] == [prompt.ids[t] for t in prompt.final]
    assert found.credit.shares.passages == (0, 0)
    nodes = found.unpruned.nodes
    logits, top = nodes[nodes["kind"] == NodeKind.LOGIT], centred_logits(hf, ids)[-1].softmax(-1).topk(10)
    assert logits[["position", "index"]].tolist() == [(len(ids) - 1, i) for i in top.indices.tolist()]
    assert_close(found.unpruned.info["logit_weights"], top.values)
    assert (nodes["kind"] == NodeKind.UNIT).sum() == 1024

    expected = Counter()
    for ends, weight in labelled(prune_by_influence(found.unpruned, share=0.99, max_edges=None)).items():
        source, target = ((NodeKind.STATE, *end[1:3], -1) if end[0] == NodeKind.UNIT else end for end in ends)
        if source[0] != NodeKind.ERROR:
            expected[target, source] += weight
    assert labelled(found.graph) == pytest.approx(dict(expected), abs=1e-5)


def test_selection_by_influence_grows_the_graph_from_the_logits():
    model = pair("qwen3")[1]
    tape, basis = record(model.network, random_ids(12)), transcoder_basis(model, random_transcoders(model)[1])
    target = next_target(tape)
    full = feature_graph_by_influence(tape, target, basis, 10**6)
    size, units = len(full.nodes), int((full.nodes["kind"] == NodeKind.UNIT).sum())
    matrix, weights = np.zeros((size, size)), np.r_[np.zeros(size - len(target.weights)), target.weights]
    matrix[full.edges["target"], full.edges["source"]] = np.abs(full.edges["weight"])
    matrix[:, (full.nodes["kind"] == NodeKind.ERROR) & (full.nodes["position"] == 0)] = 0
    matrix /= np.maximum(matrix.sum(1, keepdims=True), 1e-30)
    known = weights > 0
    for step in (8, 8, 4):
        scores = np.linalg.solve(np.eye(size) - (matrix * known[:, None]).T, weights)
        known[np.argsort(np.where(known, 1, -scores)[:units])[:step]] = True
    ours = feature_graph_by_influence(tape, target, basis, 20, step=8)
    assert ours.nodes[:20].tolist() == full.nodes[:units][known[:units]].tolist()
    edges, every = labelled(ours), labelled(full)
    assert_close(list(edges.values()), [every[key] for key in edges])


@pytest.mark.parametrize("kind", GRAPHS, ids=name)
@pytest.mark.parametrize("active", [True, False])
def test_a_prompt_of_two_tokens_and_transcoders_that_never_fire(kind, active):
    model, prompt = pair("gpt2")[1], answered(random_ids(12))
    weights, transcoders = random_transcoders(model)
    if active:
        prompt = replace(
            prompt,
            ids=(1, 5),
            pieces=("<s>", "a"),
            regions=(Region.TEMPLATE, Region.ANSWER),
            passage=(-1, -1),
            final=(1,),
        )
    for layer in weights:
        layer["b_enc"] -= 0 if active else 1000
    found = trace(model, prompt, Method(basis="transcoders", **kind), transcoders=transcoders)
    assert found.credit.gap < 1e-4
    assert len(graph_metrics(found.graph)) == 7


@pytest.mark.parametrize("kind", GRAPHS, ids=name)
@pytest.mark.parametrize("basis", ["neurons", "transcoders"])
def test_every_graph_runs_in_bfloat16(kind, basis):
    model = load_model(pair("gemma2")[0], dtype="bfloat16")
    method, transcoders = (
        Method(basis=basis, nodes=16, target="response", pass_back=True, **kind),
        coders(model, basis, skip=True, jump=True),
    )
    found = trace(model, answered(random_ids(20)), method, transcoders=transcoders)
    assert found.credit.gap < 0.1
    assert len(found.graph.edges)


def test_a_tape_from_another_model_is_not_reused():
    prompt, model = answered(random_ids(20)), pair("llama")[1]
    foreign = Response(prompt, tape=record(pair("gpt2")[1].network, prompt.ids))
    assert_close(trace(model, foreign).credit.tokens, trace(model, prompt).credit.tokens)


def test_credits_that_do_not_add_up_are_refused(monkeypatch):
    monkeypatch.setattr(Neurons, "bias_credit", lambda self, gradient: gradient.new_ones(len(gradient)))
    with pytest.raises(ModelError, match="add up"):
        trace(pair("llama")[1], answered(random_ids(20)))


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"graph": "paths"}, {}, "unknown graph 'paths'"),
        ({"share": 0}, {}, "share must be"),
        ({"nodes": 0}, {}, "at least 1"),
        ({"view": "unit"}, {}, "unit view"),
        ({"target": "next", "pass_back": True}, {}, "pass_back needs"),
        ({"basis": "transcoders"}, {}, "both or neither"),
        ({"target": "contrast"}, {}, "gold answer"),
        ({"target": "contrast"}, {"gold": "the Aul"}, "differs"),
        ({"cut_passages": True}, {"span": [5]}, "span"),
        ({}, {"span": []}, "no answer"),
        ({}, {"span": [0]}, "positions from 1"),
        ({}, {"span": [999]}, "positions from 1"),
    ],
)
def test_bad_requests(tiny_chat, settings, options, message):
    with pytest.raises(InputError, match=message):
        trace(tiny_chat, build_prompt(tiny_chat.tokenizer, EXAMPLE), Method(**settings), **options)


class PeakMemory(TorchDispatchMode):
    "The most bytes that the tensors made inside it hold at one time."

    def __init__(self):
        super().__init__()
        self.seen, self.held, self.peak = weakref.WeakSet(), 0, 0

    def change(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        for tensor in out if isinstance(out, tuple | list) else [out]:
            if isinstance(tensor, torch.Tensor) and not tensor.is_mkldnn:
                if (storage := tensor.untyped_storage()) in self.seen:
                    continue
                self.seen.add(storage)
                self.change(storage.nbytes())
                weakref.finalize(storage, self.change, -storage.nbytes())
        return out


@pytest.mark.parametrize(("graph", "patterns"), [("flow", 1), ("direct", 1.5), ("feature", 1.5)])
def test_memory_does_not_hold_the_layers_attention_patterns(graph, patterns):
    layers, heads, length = 4, 32, 512
    model = load_model(
        random_hf("llama", hidden_size=32, num_hidden_layers=layers, num_attention_heads=heads, head_dim=2)
    )
    with PeakMemory() as memory:
        trace(model, answered(random_ids(length), response=2), Method(graph=graph, nodes=2))
    assert 4 * length**2 < memory.peak < patterns * 4 * heads * length**2


def peak_bytes(model, prompt):
    with PeakMemory() as memory:
        trace(model, prompt, by_token=True, by_sentence=True)
    return memory.peak


def test_memory_grows_in_proportion_to_the_prompt():
    model = load_model(random_hf("llama", num_hidden_layers=2, max_position_embeddings=4096))
    short, long = (peak_bytes(model, answered(random_ids(length))) for length in (300, 3000))
    assert long < min(11 * short, 3000**2 * 4)


def test_a_long_answers_logits_are_never_held_at_once(monkeypatch):
    model, prompt = load_model(random_hf("llama", vocab_size=20_000)), answered(random_ids(220), response=200)
    whole = trace(model, prompt)
    monkeypatch.setattr("rag_circuits.tracing.targets._LOGIT_ROWS", 16)
    assert peak_bytes(model, prompt) < 200 * 20_000 * 4 / 2
    assert_close(trace(model, prompt).credit.tokens, whole.credit.tokens)


def in_sentences(length, response, each):
    "A prompt whose response has a line break after every `each` tokens; the last line is the final answer."
    prompt = answered(random_ids(length), response, final=each)
    ends = range(length - response + each - 1, length, each)
    return replace(prompt, pieces=tuple(p + "\n" * (t in ends) for t, p in enumerate(prompt.pieces)))


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("graph", ["flow", "direct"])
def test_a_sentences_sources_are_the_flow_into_the_positions_that_chose_its_tokens(family, graph):
    model, prompt, flows = pair(family)[1], in_sentences(LONG, 90, 30), []
    plain = trace(model, prompt, watch=[lambda layer: flows.append(layer.flow)])
    flow = sum(flows).numpy() * (np.arange(LONG) > 0)
    found = trace(model, prompt, Method(graph=graph, nodes=2), by_sentence=True)
    assert_close(found.sources.sentences, flow[59:149].reshape(3, 30, LONG).sum(1))
    assert (found.credit.tokens == plain.credit.tokens).all()
    assert found.sources.tokens.shape == plain.sources.sentences.shape == (0, LONG)


def test_all_sentences_come_from_one_backward_pass(monkeypatch):
    prompt, calls, effects = in_sentences(100, 80, 4), [], Neurons.effects
    monkeypatch.setattr(Neurons, "effects", lambda *args: calls.append(1) or effects(*args))
    found = trace(pair("llama")[1], prompt, by_token=True, by_sentence=True)
    assert (found.sources.sentences.shape, len(calls)) == ((20, 100), 3)


def test_only_sentences_in_the_target_have_sources():
    model, prompt = pair("llama")[1], in_sentences(40, 12, 4)

    def rows(prompt, target):
        return trace(model, prompt, Method(target=target), by_sentence=True).sources.sentences

    assert rows(prompt, "answer").any(1).tolist() == [False, False, True]
    assert rows(prompt, "next").shape == (0, 40)
    single = in_sentences(40, 12, 12)
    assert_close(rows(single, "grounded"), [trace(model, single).credit.tokens])


@pytest.fixture(scope="module")
def real_model():
    return load_model("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu", dtype="float32")


def test_a_real_model_finds_each_sentences_passage(real_model):
    facts = ["Hesby is a port on the Aul.", "Tarnwick has a wool fair in May.", "Orla Quenby makes glass."]
    answer = "The wool fair is in May. Glass is made by Orla Quenby. The Aul flows past Hesby."
    prompt = build_prompt(
        real_model.tokenizer, Example("x", "What is known?", tuple(map(Passage, facts)), answer)
    )
    rows = trace(real_model, prompt, by_sentence=True).sources.sentences
    assert [np.argmax(shares.passages) for shares in shares_by_row(prompt, rows)] == [1, 2, 0]


def test_a_real_model_conserves_its_target(real_model):
    model = real_model
    prompt = build_prompt(model.tokenizer, EXAMPLE)
    expected = span_value(model.hf, list(prompt.ids), prompt.final)
    assert trace(model, prompt, Method(target="response")).credit.tokens.sum() == pytest.approx(
        expected, rel=1e-4
    )
