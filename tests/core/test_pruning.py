import numpy as np
import pytest

from rag_circuits.core.errors import InputError
from rag_circuits.core.graph import Graph, NodeKind, make_edges, make_nodes
from rag_circuits.core.pruning import heaviest, prune


def star(weights, **info):
    "An edge from each position, the sink's first, into one more."
    count = len(weights)
    return Graph(
        make_nodes(NodeKind.TOKEN, np.arange(count + 1)), make_edges(range(count), count, weights), info=info
    )


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("limit", [None, 1, 6, 99])
@pytest.mark.parametrize("share", [0.01, 0.5, 0.75, 1.0])
def test_heaviest_equals_taking_one_at_a_time(seed, limit, share):
    scores = np.random.default_rng(seed).integers(0, 6, 30).astype(np.float32)  # with ties and zeros
    expected = []
    for i in sorted(range(30), key=lambda i: -scores[i]):
        if scores[expected].sum() < share * scores.sum() and len(expected) != limit:
            expected.append(i)
    assert heaviest(scores, float(scores.sum()), share, limit).tolist() == expected


def test_the_sink_and_isolated_nodes_go_and_signs_stay():
    pruned = prune(star([50, 1, -6, 3], model="m"), share=0.8, max_edges=None)
    assert pruned.nodes["position"].tolist() == [2, 3, 4]
    assert pruned.edges[["source", "target", "weight"]].tolist() == [(0, 2, -6), (1, 2, 3)]
    assert pruned.info == {"model": "m", "share": 0.8, "max_edges": None, "kept_share": 0.9}


@pytest.mark.parametrize("weights", [[], [5], [5, 0, 0]])
def test_nothing_to_keep(weights):
    pruned = prune(star(weights), share=0.8, max_edges=10)
    assert (len(pruned.nodes), len(pruned.edges), pruned.info["kept_share"]) == (0, 0, 0)


def test_unlisted_weight_counts_towards_the_total():
    graph = star([0, 1, 6, 3], unlisted_weight=10.0)
    assert prune(graph, share=0.4, max_edges=None).edges["weight"].tolist() == [6, 3]
    assert prune(graph, share=0.8, max_edges=3).info["kept_share"] == 0.5
    for cap in (None, 4):
        with pytest.raises(InputError, match="3 heaviest"):
            prune(graph, share=0.8, max_edges=cap)


def test_residual_edges_are_not_ranked_and_join_what_is_left():
    states = make_nodes(NodeKind.STATE, [[1], [2], [3]], range(4))  # numbered 4 * (position - 1) + layer
    nodes = np.concatenate([states, make_nodes(NodeKind.LOGIT, [2, 3], 4)])
    below = np.array([0, 1, 2, 4, 5, 6, 8, 9, 10])
    residual = make_edges([*below, 7, 11], [*below + 1, 12, 13], [*100 + below, 200, 300], True)
    attention = make_edges([0, 2, 5], [5, 7, 10], [4, -3, 0.1])
    pruned = prune(Graph(nodes, np.concatenate([attention, residual])), share=0.9, max_edges=None)
    places = pruned.nodes[["position", "layer"]].tolist()
    assert {(places[a], places[b], w, r) for a, b, w, r in pruned.edges.tolist()} == {
        ((1, 0), (2, 1), 4, False),
        ((1, 2), (2, 3), -3, False),
        ((1, 0), (1, 2), 100, True),
        ((2, 1), (2, 3), 105, True),
        ((2, 3), (2, 4), 200, True),
    }


@pytest.mark.parametrize(
    "rule", [{"share": 0}, {"share": 80}, {"share": np.nan}, {"max_edges": 0}, {"max_edges": -1}]
)
def test_a_senseless_rule_is_refused(rule):
    with pytest.raises(InputError, match=next(iter(rule))):
        prune(star([1, 2, 3]), **{"share": 0.8, "max_edges": None, **rule})
