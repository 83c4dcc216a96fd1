from math import comb, isnan

import networkx as nx
import numpy as np
import pytest

from rag_circuits.core.errors import InputError
from rag_circuits.core.graph import Graph, NodeKind, make_edges, make_nodes
from rag_circuits.tracing.structure import SIX, graph_metrics


def graph_of(n, sources, targets):
    return Graph(make_nodes(NodeKind.TOKEN, np.arange(n)), make_edges(sources, targets, 1.0))


def random_pair(n, p, seed):
    rng = np.random.default_rng(seed)
    joined = rng.random((n, n)) < p
    order = rng.permutation(n)
    joined = np.triu(joined, 1)[order][:, order]
    sources, targets = joined.nonzero()
    weights = rng.normal(size=len(sources))
    ours = Graph(make_nodes(NodeKind.TOKEN, np.arange(n)), make_edges(sources, targets, weights))
    return ours, nx.from_numpy_array(joined, create_using=nx.DiGraph, edge_attr=None)


def pagerank(graph):
    return nx.pagerank(graph, alpha=0.85, weight=None, tol=1e-14, max_iter=1000)


SHAPES = [(3, 0.5), (8, 0.0), (12, 1.0), (20, 0.7), (30, 0.2), (60, 0.02)]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("n", "p"), SHAPES)
def test_metrics_equal_networkx(n, p, seed):
    ours, theirs = random_pair(n, p, seed)
    census = nx.triadic_census(theirs)
    expected = {
        "dag_l": nx.dag_longest_path_length(theirs),
        "avg_deg": np.mean([degree for _, degree in theirs.degree]),
        "density": nx.density(theirs),
        "t_disc": census["003"] / sum(census.values()),
        "t_branch": census["021U"] / sum(census.values()),
        "t_fanout": census["021D"] / sum(census.values()),
        "max_pr": max(pagerank(theirs).values()),
    }
    assert graph_metrics(ours) == pytest.approx(expected, rel=1e-9, abs=0)


def test_a_hub_with_100_000_edges_is_counted_exactly():
    k = 50_000
    hub = np.full(k, k)
    found = graph_metrics(graph_of(2 * k + 1, np.r_[:k, hub], np.r_[hub, k + 1 : 2 * k + 1]))
    triples = comb(2 * k + 1, 3)
    assert found["dag_l"] == 2
    assert found["t_branch"] == found["t_fanout"] == comb(k, 2) / triples
    assert found["t_disc"] == comb(2 * k, 3) / triples


def test_a_long_chain():
    assert graph_metrics(graph_of(20_000, np.r_[:19_999], np.r_[1:20_000]))["dag_l"] == 19_999


@pytest.mark.parametrize(("sources", "targets"), [([0, 1, 2], [1, 2, 0]), ([0, 1], [1, 0]), ([0, 1], [1, 1])])
def test_a_cycle_is_refused(sources, targets):
    with pytest.raises(InputError, match="has a cycle"):
        graph_metrics(graph_of(4, sources, targets))


@pytest.mark.parametrize(
    ("n", "defined"),
    [(0, set()), (1, {"dag_l", "avg_deg", "max_pr"}), (2, {"dag_l", "avg_deg", "max_pr", "density"})],
)
def test_what_a_small_graph_lacks_is_nan(n, defined):
    found = graph_metrics(graph_of(n, [], []))
    assert list(found) == [metric.name for metric in SIX] + ["t_fanout"]
    assert {name for name, value in found.items() if not isnan(value)} == defined
