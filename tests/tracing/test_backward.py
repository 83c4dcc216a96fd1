"""Credits and edges against an independent frozen model, and against changes made to it."""

from functools import cache
from itertools import product

import numpy as np
import pytest
import torch
from frozen_model import Frozen, scaled
from tiny_models import (
    FAMILIES,
    LONG,
    answered,
    assert_close,
    centred_logits,
    dense,
    pair,
    random_ids,
    random_transcoders,
    span_value,
)

from rag_circuits.core.graph import NodeKind
from rag_circuits.tracing.method import Method
from rag_circuits.tracing.trace import trace

IDS, SPAN = random_ids(LONG), list(range(LONG - 6, LONG))
BASES = {
    "neurons": None,
    "gained": {"reads": "gained", "skip": True},
    "normalised": {"reads": "normalised", "jump": True},
    "residual": {"reads": "residual", "skip": True, "jump": True},
    "plain": {"reads": "gained"},
}
every_pair = pytest.mark.parametrize(("family", "basis"), list(product(FAMILIES, BASES)))
_TURNS = ["plain", "residual", "normalised", "gained", "residual", "gained"]
each_case = pytest.mark.parametrize(
    ("family", "basis"), [*product(FAMILIES, ["neurons"]), *zip(FAMILIES, _TURNS, strict=True)]
)


@cache
def case(family, basis, for_shares=False):
    "The frozen model, and a function that traces the same prompt with every edge."
    model, options = pair(family)[1], BASES[basis]
    weights, transcoders = random_transcoders(model, **options) if options else (None, None)

    def traced(**settings):
        method = Method(
            basis="transcoders" if options else "neurons",
            max_edges=None,
            **{"target": "response", **settings},
        )
        return trace(model, answered(IDS), method, transcoders=transcoders)

    reads = options and options["reads"]
    return Frozen(model.bridge, [IDS], weights=weights, reads=reads, for_shares=for_shares), traced


def node(graph, kind, position, layer=-1):
    [number] = np.flatnonzero(
        (graph.nodes["kind"] == kind)
        & (graph.nodes["position"] == position)
        & (graph.nodes["layer"] == layer)
    )
    return number


def change(frozen, edits, hold_units=False):
    seen = frozen.run(edits, hold_units=hold_units)
    return {key: value.detach() - frozen.clean[key] for key, value in seen.items()}


@every_pair
def test_token_credits(family, basis):
    (frozen, traced), hf = case(family, basis, True), pair(family)[0]
    assert_close(frozen.clean["logits"][0], centred_logits(hf, IDS), 2e-5)
    credit, theirs = traced().credit, frozen.credits(SPAN)
    assert credit.tokens.sum() == pytest.approx(span_value(hf, IDS, SPAN), rel=1e-4, abs=1e-4)
    assert_close(credit.embedding, theirs["embedding"])
    assert_close(credit.tokens, frozen.token_credits(SPAN))
    if basis == "neurons":
        assert not credit.error.any()
    else:
        assert_close(credit.error, sum(theirs["error", layer] for layer in frozen.layers))


@each_case
def test_flow_edges(family, basis):
    frozen, traced = case(family, basis)
    theirs, graph = frozen.credits(SPAN), traced().unpruned
    flows, matrix = [theirs["pattern", layer] for layer in frozen.layers], dense(graph)
    for layer, flow in enumerate(flows):
        at = (
            np.flatnonzero(graph.nodes["layer"] == layer - 1),
            np.flatnonzero(graph.nodes["layer"] == layer),
        )
        ours = matrix[np.ix_(at[1], at[0])]
        assert_close(np.tril(ours, -1), flow.tril(-1))
        assert not np.triu(ours, 1).any()
        if family == "qwen3":  # it has no biases, so a stream's edges out add up to its credit
            assert_close(ours.sum(0), theirs["stream", layer])
    assert_close(dense(traced(view="token").unpruned), sum(flows).tril(-1))


@each_case
def test_flow_predicts_a_scaled_embedding_and_a_removed_pattern_entry(family, basis):
    frozen, traced = case(family, basis)
    found = traced()
    position = int(np.abs(found.credit.embedding[:-7]).argmax())
    moved = frozen.terms(
        change(case(family, basis, True)[0], {"embedding": scaled(3.0, position)}), SPAN
    ).sum()
    assert moved == pytest.approx(2 * found.credit.embedding[position], rel=1e-3, abs=1e-5)
    edges = found.unpruned.edges[~found.unpruned.edges["residual"]]
    edge = edges[np.abs(edges["weight"]).argmax()]
    source, target = found.unpruned.nodes[[edge["source"], edge["target"]]]
    removal = scaled(0.0, slice(None), int(target["position"]), int(source["position"]))
    moved = frozen.terms(change(frozen, {("pattern", target["layer"]): removal}), SPAN).sum()
    assert moved == pytest.approx(-edge["weight"], rel=1e-3, abs=1e-5)


def sources(basis):
    "The kind, the layer and the frozen model's key of some sources."
    yield NodeKind.EMBEDDING, -1, "embedding"
    yield NodeKind.STATE, 0, ("units", 0)
    if basis != "neurons":
        yield NodeKind.ERROR, 1, ("error", 1)


def by_group(frozen, effects, moved):
    "How much a change moves each (layer, position) of units, in units of the target."
    return torch.stack([(moved["units", n][0] * effects["units", n]).sum(-1) for n in frozen.layers])


@each_case
def test_direct_predicts_a_doubled_source(family, basis):
    frozen, traced = case(family, basis)
    graph, effects = traced(graph="direct", nodes=3 * LONG).unpruned, frozen.gradients(SPAN)
    matrix, kind = dense(graph), graph.nodes["kind"]
    for position in (120, LONG - 10):
        for source, layer, key in sources(basis):
            moved = change(frozen, {key: scaled(2.0, position)}, hold_units=True)
            edges = matrix[:, node(graph, source, position, layer)]
            expected = np.r_[by_group(frozen, effects, moved).flatten(), frozen.terms(moved, SPAN)]
            assert_close(np.r_[edges[kind == NodeKind.STATE], edges[kind == NodeKind.LOGIT]], expected, 2e-3)


@each_case
def test_direct_in_the_token_view_predicts_a_doubled_position(family, basis):
    frozen, traced = case(family, basis)
    matrix, effects = dense(traced(graph="direct", view="token", nodes=LONG).unpruned), frozen.gradients(SPAN)
    keys = [key for key in frozen.clean if key == "embedding" or key[0] in ("units", "error")]
    for position in (0, 60, LONG - 10):
        moved = change(frozen, dict.fromkeys(keys, scaled(2.0, position)), hold_units=True)
        expected = by_group(frozen, effects, moved).sum(0)
        expected[SPAN[0] - 1 : -1] += frozen.terms(moved, SPAN)
        expected[position] = 0
        assert_close(matrix[:, position], expected, 2e-3)


@each_case
def test_feature_keeps_the_strongest_units_and_predicts_a_doubled_one(family, basis):
    frozen, traced = case(family, basis)
    graph, effects = traced(graph="feature", view="unit", nodes=80).unpruned, frozen.gradients(SPAN)
    matrix, kind = dense(graph), graph.nodes["kind"]
    units = graph.nodes[kind == NodeKind.UNIT]

    def stacked(values):
        return np.stack([values["units", layer].squeeze(0) for layer in frozen.layers])

    at = units["layer"], units["position"], units["index"]
    assert_close(units["activation"], stacked(frozen.clean)[at])
    strength = np.abs(stacked(frozen.clean) * stacked(effects))
    assert_close(np.sort(strength[at]), np.sort(strength[:, 1:], axis=None)[-80:])

    first = units[0]
    edits = [(0, ("units", first["layer"]), scaled(2.0, int(first["position"]), int(first["index"])))]
    for source, layer, key in sources(basis):
        if source != NodeKind.STATE:
            edits.append((node(graph, source, LONG - 10, layer), key, scaled(2.0, LONG - 10)))
    for number, key, edit in edits:
        moved = change(frozen, {key: edit}, hold_units=True)
        ours = matrix[(kind == NodeKind.UNIT) | (kind == NodeKind.LOGIT), number]
        assert_close(ours, np.r_[stacked(moved)[at], frozen.terms(moved, SPAN)], 2e-3)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("side", ["left", "right"])
def test_an_example_traces_alone_as_in_a_padded_batch(family, side):
    model, ids, pad = pair(family)[1], random_ids(60, seed=3), 15
    start = pad if side == "left" else 0
    padded, mask = ([0] * start + row + [0] * (pad - start) for row in (ids, [1] * 60))
    frozen = Frozen(model.bridge, [random_ids(75), padded], mask=[[1] * 75, mask])
    span, own = [start + t for t in range(54, 60)], slice(start, start + 60)
    found = trace(model, answered(ids), Method(view="token", target="response", max_edges=None))
    theirs = frozen.credits(span, row=1)
    assert_close(found.credit.tokens, frozen.token_credits(span, row=1)[own])
    assert_close(dense(found.unpruned), sum(theirs["pattern", n] for n in frozen.layers)[own, own].tril(-1))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("basis", ["neurons", "residual"])
def test_pass_back_equals_handing_credit_on_from_the_last_position(family, basis):
    (hf, model), ids = pair(family), random_ids(70)
    for i in range(10):  # a greedy response, but for one token that the model would never choose
        logits = centred_logits(hf, ids)[-1]
        ids.append(int(logits.argmin() if i == 3 else logits.argmax()))
    options, span = BASES[basis], list(range(70, 80))
    coders, transcoders = random_transcoders(model, **options) if options else (None, None)
    frozen = Frozen(model.bridge, [ids], weights=coders, reads=options and options["reads"], for_shares=True)
    logits, weights = frozen.terms(frozen.clean, span), torch.tensor([0.0] * 8 + [1.0] * 2)
    chosen = [i for i in range(10) if logits[i] >= 1]
    assert 3 not in chosen
    assert len(chosen) > 6
    for i in reversed(chosen):
        weights[i] += frozen.credits(span, weights=weights)["embedding"][span[i]] / logits[i]
    expected = frozen.credits(span, weights=weights)["embedding"]
    expected[[span[i] for i in chosen]] = 0

    method = Method(basis="transcoders" if options else "neurons", target="answer", pass_back=True)
    credit = trace(model, answered(ids, response=10), method, transcoders=transcoders).credit
    assert_close(credit.embedding, expected, 5e-4)
    assert credit.tokens.sum() == pytest.approx(span_value(hf, ids, span[-2:]), rel=1e-4)
