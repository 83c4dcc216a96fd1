"""Time the structural metrics beside networkx's, on one seeded random graph.

Usage: python benchmarks/metrics.py [--nodes N] [--edges M]
"""

import argparse
import math
import statistics
import sys
import timeit
from collections.abc import Callable
from functools import partial

import networkx as nx
import numpy as np

from rag_circuits.core.graph import Graph, NodeKind, make_edges, make_nodes
from rag_circuits.tracing.structure import graph_metrics, longest_path, pagerank


def random_dag(nodes: int, edges: int) -> Graph:
    sources, targets = np.triu_indices(nodes, 1)
    kept = np.random.default_rng(0).choice(len(sources), edges, replace=False)
    return Graph(make_nodes(NodeKind.TOKEN, np.arange(nodes)), make_edges(sources[kept], targets[kept], 1.0))


def as_networkx(graph: Graph) -> nx.DiGraph:
    converted = nx.empty_graph(len(graph.nodes), nx.DiGraph)
    converted.add_edges_from(graph.edges[["source", "target"]].tolist())
    return converted


def networkx_pagerank(graph: nx.DiGraph) -> dict[int, float]:
    return nx.pagerank(graph, weight=None, tol=1e-14, max_iter=1000)


def networkx_metrics(graph: nx.DiGraph) -> dict[str, float]:
    census = nx.triadic_census(graph)
    triples = sum(census.values())
    return {
        "dag_l": nx.dag_longest_path_length(graph),
        "avg_deg": 2 * graph.number_of_edges() / len(graph),
        "density": nx.density(graph),
        "t_disc": census["003"] / triples,
        "t_branch": census["021U"] / triples,
        "max_pr": max(networkx_pagerank(graph).values()),
        "t_fanout": census["021D"] / triples,
    }


def through_networkx(measure: Callable[[nx.DiGraph], object], graph: Graph) -> object:
    return measure(as_networkx(graph))


def milliseconds(run: Callable[[], object]) -> float:
    return 1000 * statistics.median(timeit.repeat(run, number=1, repeat=5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=600)
    parser.add_argument("--edges", type=int, default=5000)
    args = parser.parse_args()
    graph = random_dag(args.nodes, args.edges)

    ours = graph_metrics(graph)
    theirs = networkx_metrics(as_networkx(graph))
    differing = [name for name in ours if not math.isclose(ours[name], theirs[name], rel_tol=1e-8)]
    if differing:
        sys.exit(f"these metrics differ from networkx's: {', '.join(differing)}")

    print(f"{graph}; the values agree; median of 5 runs, each starting from our tables")
    print(f"{'':14}{'ours, ms':>10}{'networkx, ms':>14}{'ratio':>7}")
    measures = {
        "longest path": (longest_path, nx.dag_longest_path_length),
        "PageRank": (pagerank, networkx_pagerank),
        "all metrics": (graph_metrics, networkx_metrics),
    }
    for name, (measure, peer) in measures.items():
        our_time = milliseconds(partial(measure, graph))
        their_time = milliseconds(partial(through_networkx, peer, graph))
        print(f"{name:14}{our_time:10.1f}{their_time:14.1f}{their_time / our_time:7.1f}")


if __name__ == "__main__":
    main()
