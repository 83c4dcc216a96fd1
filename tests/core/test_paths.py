"""The strongest path of a pruned graph."""

from rag_circuits.core.graph import Graph, NodeKind, make_edges, make_nodes
from rag_circuits.core.paths import strongest_path


def test_a_tiny_edge_does_not_inherit_the_weight_of_the_node_that_it_alone_feeds():
    kinds = [NodeKind.EMBEDDING, NodeKind.EMBEDDING, NodeKind.STATE, NodeKind.LOGIT]
    nodes = make_nodes(kinds, position=[1, 2, 3, 3])
    graph = Graph(nodes, make_edges([0, 2, 1], [2, 3, 3], [0.01, 5.0, 1.0]))
    assert strongest_path(graph, {1, 2})[["source", "target"]].tolist() == [(1, 3)]


def test_a_stream_carries_a_path_even_when_its_total_is_negative():
    kinds = [NodeKind.EMBEDDING, NodeKind.EMBEDDING, NodeKind.STATE, NodeKind.STATE, NodeKind.LOGIT]
    edges = make_edges([0, 2, 1, 3], [2, 3, 3, 4], [2.0, -1.0, 0.01, 3.0], [False, True, False, True])
    path = strongest_path(Graph(make_nodes(kinds, position=[1, 2, 3, 3, 3]), edges), {1, 2})
    assert path["source"].tolist() == [0, 2, 3]
