from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

from rag_circuits.core.errors import InputError
from rag_circuits.core.graph import Graph, NodeKind, make_edges, make_nodes
from rag_circuits.core.pruning import influence, prune_by_influence

KINDS = np.repeat([NodeKind.EMBEDDING, NodeKind.ERROR, NodeKind.UNIT, NodeKind.LOGIT], [4, 4, 30, 2])
WEIGHTS = np.r_[np.zeros(38), 0.7, 0.2]


def random_matrix(seed):
    rng = np.random.default_rng(seed)
    matrix = np.tril(rng.normal(size=(40, 40)) ** 3 * (rng.random((40, 40)) < 0.5), -1).astype(np.float32)
    matrix[:8], matrix[:, 38:] = 0, 0
    return matrix.astype(float)


def graph_of(matrix):
    targets, sources = matrix.nonzero()
    edges = make_edges(sources, targets, matrix[targets, sources])
    return Graph(make_nodes(KINDS, np.arange(40)), edges, info={"logit_weights": [0.7, -0.2]})


def normalised(matrix):
    return np.abs(matrix) / np.maximum(np.abs(matrix).sum(1, keepdims=True), 1e-30)


def over_all_paths(matrix):
    return WEIGHTS @ np.linalg.inv(np.eye(40) - normalised(matrix)) - WEIGHTS


def in_top_share(scores, share):
    "Those that are still needed after all larger ones."
    flat = scores.ravel()
    return ((flat > flat[:, None]) @ flat < share * flat.sum()).reshape(scores.shape)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_influence_sums_over_all_paths(form):
    matrix = random_matrix(0)
    np.testing.assert_allclose(
        influence(form(normalised(matrix)), WEIGHTS), over_all_paths(matrix), atol=1e-12
    )


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("share", [0.6, 0.8, 0.99])
def test_pruning_equals_a_dense_computation(seed, share):
    matrix = random_matrix(seed)
    nodes = in_top_share(over_all_paths(matrix), share) | np.isin(KINDS, [NodeKind.EMBEDDING, NodeKind.LOGIT])
    among = matrix * np.outer(nodes, nodes)
    kept = in_top_share(normalised(among) * (over_all_paths(among) + WEIGHTS)[:, None], share)
    for _ in range(40):
        loose = (KINDS == NodeKind.UNIT) & ~(kept.any(0) & kept.any(1))
        kept[loose], kept[:, loose] = False, False
    pruned = prune_by_influence(graph_of(matrix), share=share, max_edges=None)
    ours, at = np.zeros((40, 40)), pruned.nodes["position"]
    ours[at[pruned.edges["target"]], at[pruned.edges["source"]]] = pruned.edges["weight"]
    assert kept.any()
    np.testing.assert_array_equal(ours, matrix * kept)


def test_the_sinks_error_nodes_take_no_part():
    matrix = random_matrix(0)
    matrix[8:, 4] = 1000
    loud = graph_of(matrix)
    loud.nodes["position"][4], matrix[:, 4] = 0, 0
    ours, expected = (prune_by_influence(g, share=0.8, max_edges=None) for g in (loud, graph_of(matrix)))
    assert ours.edges.tolist() == expected.edges.tolist()


def test_a_cap_on_the_edges():
    assert 0 < len(prune_by_influence(graph_of(random_matrix(0)), share=1.0, max_edges=20).edges) <= 20


def test_a_graph_with_no_edges():
    assert not len(prune_by_influence(graph_of(np.zeros((40, 40))), share=0.8, max_edges=None).nodes)


def test_a_pruned_graph_that_lost_a_logit_can_be_pruned_again():
    matrix = random_matrix(0)
    matrix[38] = 0
    once = prune_by_influence(graph_of(matrix), share=1.0, max_edges=None)
    assert (once.nodes["kind"] == NodeKind.LOGIT).sum() == 1
    assert 0 < len(prune_by_influence(once, share=0.8, max_edges=None).edges) < len(once.edges)


def test_a_graph_without_logit_weights_is_refused():
    with pytest.raises(InputError, match="`feature` graph"):
        prune_by_influence(replace(graph_of(random_matrix(0)), info={}), share=0.8, max_edges=None)
