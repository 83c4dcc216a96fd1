from collections import Counter

import numpy as np
import pytest

from rag_circuits.core.errors import InputError
from rag_circuits.core.graph import Graph, NodeKind, make_edges, make_nodes
from rag_circuits.core.pruning import merge

NODES = np.concatenate(
    [
        make_nodes(NodeKind.EMBEDDING, range(3), -1, [7, 7, 8]),
        make_nodes(NodeKind.ERROR, range(3), 0),
        make_nodes(NodeKind.UNIT, *np.indices((3, 2, 4)), np.arange(24).reshape(3, 2, 4)),
        make_nodes(NodeKind.LOGIT, 2, 2, [5, 6], [0.5, 0.25]),
    ]
)


def group(node, view):
    kind, position, layer, _, _ = node
    if view == "token":
        return NodeKind.TOKEN, position, -1, -1, 0
    return (NodeKind.STATE, position, layer, -1, 0) if kind == NodeKind.UNIT else node


@pytest.mark.parametrize("view", ["layer", "token"])
def test_edges_are_summed_with_their_signs_between_groups(view):
    sources, targets = np.triu_indices(len(NODES), 1)
    edges = make_edges(sources, targets, np.random.default_rng(0).normal(size=len(sources)))
    graph, expected = Graph(NODES.copy(), edges, info={"model": "m", "logit_weights": [2, 1]}), Counter()
    for source, target, weight, _ in edges.tolist():
        ends = tuple(group(NODES[end].tolist(), view) for end in (source, target))
        if ends[0] != ends[1]:
            expected[ends] += weight
    merged = merge(graph, view)
    nodes = merged.nodes.tolist()
    assert len(merged.edges) == len(expected)
    assert {(nodes[a], nodes[b]): w for a, b, w, _ in merged.edges.tolist()} == pytest.approx(dict(expected))
    assert merged.info == {"model": "m", "view": view}
    assert graph.nodes.tolist() == NODES.tolist()


@pytest.mark.parametrize(
    "graph", [Graph(NODES, make_edges([6], [10], [1.0])), Graph(NODES[:0], make_edges([], [], []))]
)
def test_nothing_is_left(graph):
    merged = merge(graph, "token")
    assert (len(merged.nodes), len(merged.edges)) == (0, 0)


def test_an_unknown_view():
    with pytest.raises(InputError, match="layer, token"):
        merge(Graph(NODES, make_edges([], [], [])), "unit")
