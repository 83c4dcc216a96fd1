"""Compare our `feature` and `direct` graphs with one that circuit-tracer computed.

Usage: python benchmarks/parity.py DIR [--complete]

DIR is laid out like tests/data/reference/tiny_llama, whose README gives the format. It may list only some
of the active features, as circuit-tracer does under `max_feature_nodes`. A feature that is active for us
and was not for circuit-tracer then shows as a difference in the error nodes' edges.

The exit status is 1 if any absolute error is above 1e-4 or the features differ, and 2 for an unusable DIR.
"""

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.numpy import load_file
from scipy import sparse

from rag_circuits.core.errors import InputError, RagCircuitsError
from rag_circuits.core.graph import Graph, NodeKind
from rag_circuits.models.forward import Tape, record
from rag_circuits.models.loading import load_model
from rag_circuits.tracing.backward import backward
from rag_circuits.tracing.bases import Basis, Units, transcoder_basis
from rag_circuits.tracing.direct import DirectGraph
from rag_circuits.tracing.feature import feature_graph
from rag_circuits.tracing.targets import make_target
from rag_circuits.transcoders.files import load_transcoders

TOLERANCE = 1e-4


@dataclass(frozen=True)
class Reference:
    "circuit-tracer's graph, with its features sorted."

    ids: list[int]
    logit_ids: list[int]
    depth: int
    features: np.ndarray  # rows of layer, position, index
    activations: np.ndarray
    adjacency: np.ndarray  # (targets, sources)

    @property
    def logit_weights(self) -> np.ndarray:
        "The target of the `direct` graph. Unequal weights keep the logits from standing in for one another."
        weights = 1 / np.arange(1, len(self.logit_ids) + 1)
        return weights / weights.sum()


def read_reference(path: Path, depth: int) -> Reference:
    try:
        saved = load_file(path)
        ids, logit_ids, features, activations, adjacency = (
            saved[name] for name in ("input_ids", "logit_ids", "features", "activations", "adjacency")
        )
    except (OSError, SafetensorError, KeyError) as error:
        raise InputError(f"can't read {path}: {error!r}") from error
    size = len(features) + (depth + 1) * len(ids) + len(logit_ids)
    if adjacency.shape != (size, size) or activations.shape != (len(features),):
        raise InputError(f"the tensors in {path} do not describe one graph of {size:,} nodes")
    order = np.lexsort(features.T[::-1])
    nodes = np.r_[order, len(features) : size]
    adjacency = adjacency[np.ix_(nodes, nodes)].astype(float)
    return Reference(ids.tolist(), logit_ids.tolist(), depth, features[order], activations[order], adjacency)


def credited_edges(reference: Reference) -> np.ndarray:
    "Each edge times its target's total effect on the weighted logits, from the reference alone."
    adjacency, layers = reference.adjacency, reference.features[:, 0]
    effects = np.zeros(len(adjacency))
    effects[-len(reference.logit_ids) :] = reference.logit_weights
    for layer in reversed(range(reference.depth)):
        own = np.flatnonzero(layers == layer)
        effects[own] = effects @ adjacency[:, own] / reference.activations[own]
    return effects[:, None] * adjacency


def labels(nodes: np.ndarray, view: str) -> np.ndarray:
    "The node of a view that each of these belongs to, as rows of numbers."
    if view == "token":
        return nodes["position"][:, None]
    unit = nodes["kind"] == NodeKind.UNIT
    kind, index = np.where(unit, NodeKind.STATE, nodes["kind"]), np.where(unit, -1, nodes["index"])
    return np.stack([kind, nodes["position"], nodes["layer"], index], 1)


def matrix(graph: Graph) -> sparse.csr_array:
    "The graph's adjacency, with a row for each target."
    edges, shape = graph.edges, (len(graph.nodes),) * 2
    return sparse.csr_array((edges["weight"].astype(float), (edges["target"], edges["source"])), shape=shape)


def direct_error(ours: Graph, nodes: np.ndarray, credited: np.ndarray, view: str) -> float:
    "The largest difference between our `direct` graph and the reference's credited edges, summed by group."
    both = np.concatenate([labels(nodes, view), labels(ours.nodes, view)])
    groups, group = np.unique(both, axis=0, return_inverse=True)
    member = sparse.csr_array((np.ones(len(both)), (np.arange(len(both)), group)))
    difference = (
        member.T @ sparse.block_diag([sparse.csr_array(credited), -matrix(ours)]) @ member
    ).toarray()
    np.fill_diagonal(difference, 0)
    sink = groups[:, 0] == 0 if view == "token" else (groups[:, :2] == (NodeKind.ERROR, 0)).all(1)
    return float(np.abs(difference[:, ~sink]).max())


class Listed:
    "A layer's units with those that a reference leaves out held constant, so no credit passes through them."

    def __init__(self, units: Units, listed: torch.Tensor, decoders: torch.Tensor) -> None:
        self.units, self.listed = units, listed
        self.activations = units.activations * listed
        self.written = self.activations @ decoders

    def encode(self, effects, positions):
        return self.units.encode(effects * self.listed[positions], positions)

    def __getattr__(self, name):
        return getattr(self.units, name)


def only_listed(basis: Basis, features: torch.Tensor, transcoders) -> Basis:
    def restricted(layer, mlp, state):
        units = basis(layer, mlp, state)
        listed = torch.zeros_like(units.activations)
        listed[*features[features[:, 0] == layer, 1:].T] = 1
        return Listed(units, listed, transcoders[layer].W_dec)

    return restricted


def active_features(tape: Tape, basis: Basis) -> set[tuple[int, ...]]:
    return {
        (layer, *at)
        for layer, block in enumerate(tape.network.blocks)
        for at in basis(layer, block.mlp, tape.state(layer)).activations.nonzero().tolist()
    }


def largest_errors(reference: Reference, tape: Tape, basis: Basis) -> dict[str, float]:
    positions = [len(reference.ids) - 1] * len(reference.logit_ids)
    target = make_target(tape, positions, reference.logit_ids, reference.logit_weights.tolist())
    graph = feature_graph(tape, target, basis, torch.tensor(reference.features).long())
    nodes, count = graph.nodes, len(reference.features)
    compared = (nodes["kind"] != NodeKind.ERROR) | (nodes["position"] > 0)
    errors = {
        "activations": float(np.abs(nodes["activation"][:count] - reference.activations).max(initial=0)),
        "feature graph": float(np.abs(matrix(graph).toarray() - reference.adjacency)[:, compared].max()),
    }
    backward(tape, target, basis, watch=[direct := DirectGraph(tape, target, basis, None)])
    credited = credited_edges(reference)
    for view in ("layer", "token"):
        ours = direct.graph(view, reference.depth * len(reference.ids))
        errors[f"direct graph, {view} view"] = direct_error(ours, nodes, credited, view)
    return errors


@torch.no_grad()
def compare(folder: Path, complete: bool) -> bool:
    "Print the comparison, and say whether the graphs agree."
    if not (folder / "model").is_dir():
        raise InputError(f"{folder} has no folder named model")
    model = load_model(folder / "model", device="cpu", dtype="float32")
    transcoders = load_transcoders(folder / "transcoders", model, reads="gained", min_explained=None)
    reference = read_reference(folder / "graph.safetensors", len(model.network.blocks))
    tape, basis = record(model.network, reference.ids), transcoder_basis(model, transcoders)
    ours, theirs = active_features(tape, basis), set(map(tuple, reference.features.tolist()))
    missing, extra = theirs - ours, ours - theirs
    print(
        f"{reference.depth} layers, {len(reference.ids)} tokens, {len(reference.logit_ids)} logits; "
        f"the reference lists {len(theirs):,} features, and we find {len(ours):,} active"
    )
    for name, features in [("missing", missing), ("extra", extra if complete else set())]:
        if features:
            print(f"FAIL: {len(features):,} {name} features, first (layer, position, index) {min(features)}")
            return False
    if extra:
        basis = only_listed(basis, torch.tensor(reference.features).long(), transcoders)
    errors = largest_errors(reference, tape, basis)
    for name, error in errors.items():
        print(f"{name:26}{error:.2e}")
    largest = np.max(list(errors.values()))
    agree = bool(largest <= TOLERANCE)
    print(f"{'ok' if agree else 'FAIL'}: the largest error is {largest:.2e}; the limit is {TOLERANCE:.0e}")
    return agree


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", metavar="DIR", type=Path)
    parser.add_argument("--complete", action="store_true", help="DIR must list every active feature")
    options = parser.parse_args(arguments)
    try:
        return 0 if compare(options.folder, options.complete) else 1
    except RagCircuitsError as error:
        print(error, file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
