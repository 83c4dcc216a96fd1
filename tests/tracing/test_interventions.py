"""Paths, interventions in the real model, and the estimates of memory and time."""

from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tiny_models import FAMILIES, answered, pair, random_ids, random_transcoders

from rag_circuits.core.errors import InputError
from rag_circuits.core.graph import NodeKind
from rag_circuits.core.paths import strongest_path
from rag_circuits.core.prompt import Region
from rag_circuits.models.forward import tape_bytes
from rag_circuits.tracing.interventions import intervene
from rag_circuits.tracing.memory import flow_memory, seconds_per_token
from rag_circuits.tracing.method import Method
from rag_circuits.tracing.trace import trace

PROMPT = answered(random_ids(30))


@pytest.mark.parametrize("graph", ["flow", "direct"])
def test_a_path_runs_from_the_passage_to_a_logit(graph):
    found, passage = (
        trace(pair("llama")[1], PROMPT, Method(graph=graph)).graph,
        PROMPT.positions(Region.PASSAGE, 1),
    )
    path = strongest_path(found, passage)
    assert found.nodes["position"][path["source"][0]] in passage
    assert found.nodes["kind"][path["target"][-1]] == NodeKind.LOGIT
    assert (path["source"][1:] == path["target"][:-1]).all() and (path["weight"][~path["residual"]] > 0).all()
    with pytest.raises(InputError, match="no positive path"):
        strongest_path(found, [0])


@pytest.mark.parametrize("family", FAMILIES)
def test_cutting_an_edge_changes_its_target_and_nothing_before(family):
    hf, model = pair(family)
    graph = trace(model, PROMPT).graph
    edge = np.sort(graph.edges[~graph.edges["residual"]], order="weight")[-1:]
    whole, cut = intervene(model, graph), intervene(model, graph, edges=edge)
    torch.testing.assert_close(whole, hf(torch.tensor([PROMPT.ids])).logits[0], atol=1e-4, rtol=0)
    assert (
        int(((cut - whole).abs().amax(1) > 1e-5).nonzero()[0]) == graph.nodes["position"][edge["target"][0]]
    )
    assert torch.equal(intervene(model, graph), whole)


@torch.no_grad()
def test_silencing_a_neuron_equals_a_plain_hook():
    hf, model = pair("llama")
    graph = trace(model, PROMPT, Method(graph="feature", view="unit", nodes=8)).graph
    _, position, layer, index, activation = graph.nodes[0].tolist()

    def silence(module, args):
        assert float(args[0][0, position, index]) == pytest.approx(activation, rel=1e-4)
        args[0][0, position, index] = 0

    with hf.model.layers[layer].mlp.down_proj.register_forward_pre_hook(silence):
        expected = hf(torch.tensor([PROMPT.ids])).logits[0]
    torch.testing.assert_close(intervene(model, graph, units=[0]), expected, atol=1e-4, rtol=0)
    with pytest.raises(InputError, match="only the edges of a `flow` graph"):
        intervene(model, graph, edges=graph.edges)
    with pytest.raises(InputError, match="only neurons"):
        intervene(model, graph, units=[len(graph.nodes) - 1])


def test_a_feature_is_scaled_and_patched_at_its_position():
    _, model = pair("llama")
    _, coders = random_transcoders(model)
    method = Method(graph="feature", view="unit", basis="transcoders", nodes=8)
    graph = trace(model, PROMPT, method, transcoders=coders).graph
    whole = intervene(model, graph)

    def first_changed(**change):
        logits = intervene(model, graph, units=[0], transcoders=coders, **change)
        return ((logits - whole).abs().amax(1) > 1e-5).nonzero()[:1, 0].tolist()

    position = [graph.nodes["position"][0]]
    assert first_changed() == first_changed(donor=answered(random_ids(30, seed=1))) == position
    assert first_changed(factor=1.0) == first_changed(donor=PROMPT) == []
    with pytest.raises(InputError, match="give `transcoders`"):
        intervene(model, graph, units=[0])
    with pytest.raises(InputError, match="has 31 tokens"):
        first_changed(donor=answered(random_ids(31)))


@pytest.mark.parametrize(("tokens", "keep"), [(500, "all"), (10**7, "inputs")])
def test_the_estimate_counts_the_real_weights_and_tape(tokens, keep):
    hf, model = pair("qwen3")
    parts = flow_memory(hf.config, tokens, dtype=torch.float32)
    assert parts["weights"] == sum(parameter.nbytes for parameter in hf.parameters())
    assert parts["tape"] == tape_bytes(model.network, tokens, keep)


@pytest.mark.parametrize(("timed_bytes", "layers_run"), [(1, 1), (1e9, 12)])
def test_the_time_of_the_layers_that_were_run_is_scaled_to_all(monkeypatch, timed_bytes, layers_run):
    config = SimpleNamespace(
        hidden_size=32, num_attention_heads=4, intermediate_size=64, num_hidden_layers=12
    )
    monkeypatch.setattr("rag_circuits.tracing.memory._TIMED_BYTES", timed_bytes)
    monkeypatch.setattr("rag_circuits.tracing.memory.time", SimpleNamespace(perf_counter=count().__next__))
    found = seconds_per_token(config, torch.device("cpu"), torch.float32, tokens=100)
    assert found == pytest.approx(12 / layers_run / 100)  # each run takes one tick of that clock
