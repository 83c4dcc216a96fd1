"""Time the six structural metrics beside networkx's, on one seeded random graph.

Usage: python benchmarks/metrics.py [--nodes N] [--edges M]
"""

import argparse
import math
import statistics
import sys
import timeit

import networkx as nx
import numpy as np

from rag_circuits.core.graph import Graph, NodeKind, make_edges, make_nodes
from rag_circuits.tracing.structure import graph_metrics


def random_dag(nodes: int, edges: int) -> Graph:
    sources, targets = np.triu_indices(nodes, 1)
    kept = np.random.default_rng(0).choice(len(sources), edges, replace=False)
    return Graph(make_nodes(NodeKind.TOKEN, np.arange(nodes)), make_edges(sources[kept], targets[kept], 1.0))


def networkx_metrics(graph: nx.DiGraph) -> dict[str, float]:
    census = nx.triadic_census(graph)
    triples = sum(census.values())
    return {
        "dag_l": nx.dag_longest_path_length(graph),
        "avg_deg": 2 * graph.number_of_edges() / len(graph),
        "density": nx.density(graph),
        "t_disc": census["003"] / triples,
        "t_branch": census["021U"] / triples,
        "max_pr": max(nx.pagerank(graph, weight=None, tol=1e-14, max_iter=1000).values()),
        "t_fanout": census["021D"] / triples,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=600)
    parser.add_argument("--edges", type=int, default=5000)
    args = parser.parse_args()
    graph = random_dag(args.nodes, args.edges)
    peer = nx.empty_graph(args.nodes, nx.DiGraph)
    peer.add_edges_from(graph.edges[["source", "target"]].tolist())

    found, expected = graph_metrics(graph), networkx_metrics(peer)
    if differing := [name for name in found if not math.isclose(found[name], expected[name], rel_tol=1e-8)]:
        sys.exit(f"these metrics differ from networkx's: {', '.join(differing)}")
    ours, theirs = (
        statistics.median(timeit.repeat(run, number=1, repeat=5))
        for run in (lambda: graph_metrics(graph), lambda: networkx_metrics(peer))
    )
    print(f"{graph}; the values agree; median of 5 runs")
    print(f"rag_circuits  {ours:.4f} s\nnetworkx      {theirs:.4f} s\nratio         {theirs / ours:.1f}")


if __name__ == "__main__":
    main()
