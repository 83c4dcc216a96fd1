"""Times circuit-tracer 0.5.0 beside ours, with the same model, transcoders, prompt, number type and threads.

Goals: 3 times faster for the same `feature` graph, 15 times for a `direct` graph over that graph's positions,
and 100 times for `flow`. Those two are coarser graphs: they have no single features among their nodes.
Every time includes the forward pass. circuit-tracer needs an older transformers, so it runs in its own
environment, which is made on first use. Without --transcoders, ours are trained if the cache lacks them.
"""

import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import harness
import numpy as np
import pandas as pd
import torch
from safetensors.torch import load_file, save_file

from rag_circuits.core.graph import Graph, NodeKind
from rag_circuits.models.forward import record
from rag_circuits.models.loading import Model, load_model
from rag_circuits.models.prompts import build_prompt
from rag_circuits.study.survey import ensure_transcoders
from rag_circuits.tracing.backward import backward
from rag_circuits.tracing.bases import transcoder_basis
from rag_circuits.tracing.direct import DirectGraph
from rag_circuits.tracing.feature import feature_graph_by_influence
from rag_circuits.tracing.method import Method
from rag_circuits.tracing.targets import next_target
from rag_circuits.tracing.trace import trace
from rag_circuits.transcoders.files import load_transcoders
from rag_circuits.transcoders.sets import TranscoderSet

STEP = 256  # both sides choose this many features in each round


def run_peer(python: Path, model: Model, transcoders: TranscoderSet, job: dict) -> tuple[float, dict]:
    is_top_k = not isinstance(transcoders[0].activation_fn, torch.nn.ReLU)
    if (
        is_top_k
        or transcoders.reads != "gained"
        or {"threshold", "W_skip"} & set(transcoders[0].state_dict())
    ):
        sys.exit("the peer is built here for ReLU transcoders that read the MLP's input only")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model.hf.save_pretrained(folder / "model")
        (folder / "transcoders").mkdir()
        for layer in range(len(transcoders)):
            weights = {**transcoders[layer].state_dict(), "W_enc": transcoders[layer].W_enc.T}
            file = folder / f"transcoders/layer_{layer}.safetensors"
            save_file({name: weight.contiguous() for name, weight in weights.items()}, file)
        (folder / "job.json").write_text(json.dumps(job))
        subprocess.run([python, Path(__file__).with_name("circuit_tracer_side.py"), folder], check=True)
        return json.loads((folder / "seconds.json").read_text()), load_file(folder / "graph.safetensors")


def compare(ours: Graph, theirs: dict) -> dict[str, float]:
    """How many features the two graphs share, and how far the edges among those differ."""
    units = ours.nodes[ours.nodes["kind"] == NodeKind.UNIT][["layer", "position", "index"]].tolist()
    number = {tuple(feature): n for n, feature in enumerate(theirs["features"].tolist())}
    mine, peer = np.array([(n, number[unit]) for n, unit in enumerate(units) if unit in number]).T
    among = ours.edges[(ours.edges["source"] < len(units)) & (ours.edges["target"] < len(units))]
    matrix = np.zeros((len(units), len(units)))
    matrix[among["target"], among["source"]] = among["weight"]
    expected = theirs["adjacency"].numpy()[np.ix_(peer, peer)]
    error = np.linalg.norm(matrix[np.ix_(mine, mine)] - expected) / np.linalg.norm(expected)
    return {"same_features": len(mine) / len(number), "edge_error": float(error)}


@torch.no_grad()
def main() -> None:
    parser = harness.parser(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.set_defaults(dtype="float32")  # on a processor the peer is very slow in bfloat16
    parser.add_argument("--transcoders")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--nodes", type=int, default=1024)
    parser.add_argument("--batch", type=int, default=16, choices=[4, 8, 16, 32, 64], help="the peer's")
    parser.add_argument("--envs", type=Path, default=Path("out/environments"))
    args = parser.parse_args()
    python = harness.peer_python(args.envs, "circuit-tracer", "0.5.0")
    model = load_model(args.model, device="cpu", dtype=args.dtype)
    transcoders = load_transcoders(args.transcoders, model) if args.transcoders else ensure_transcoders(model)
    example = harness.example_of_length(model, args.tokens)
    prompt = build_prompt(model.tokenizer, replace(example, answer=None))
    job = {"ids": prompt.ids, "nodes": args.nodes, "batch": args.batch, "step": STEP}
    job |= {"dtype": model.identity["dtype"], "threads": torch.get_num_threads()}
    peer_seconds, theirs = run_peer(python, model, transcoders, job)
    basis, graphs = transcoder_basis(model, transcoders), {}

    def feature() -> None:
        tape = record(model.network, prompt.ids)
        graphs["feature"] = feature_graph_by_influence(tape, next_target(tape), basis, args.nodes, step=STEP)

    def direct() -> None:
        tape = record(model.network, prompt.ids)
        target = next_target(tape)
        backward(tape, target, basis, watch=[builder := DirectGraph(tape, target, basis, None)])
        builder.over_positions(theirs["features"][:, 1].unique())

    def flow() -> None:
        trace(model, prompt, Method(basis="transcoders", target="next"), transcoders=transcoders)

    jobs = {"forward pass": lambda: model.hf(torch.tensor([prompt.ids])), "direct": direct, "flow": flow}
    rounds = pd.DataFrame(harness.take_turns(jobs, 3)).median()
    seconds = {"circuit-tracer": peer_seconds, "feature": harness.seconds(feature), **rounds}
    rows = pd.DataFrame({"job": list(seconds), "seconds": list(seconds.values())})
    rows["passes"], rows["speed_up"] = (
        rows["seconds"] / rounds["forward pass"],
        peer_seconds / rows["seconds"],
    )
    about = {"tokens": len(prompt), "nodes": args.nodes, "batch": args.batch}
    about |= {"positions": len(theirs["features"][:, 1].unique()), **compare(graphs["feature"], theirs)}
    harness.save(rows, args.out, "peers", model, **about, transcoders=transcoders.fingerprint)


if __name__ == "__main__":
    main()
