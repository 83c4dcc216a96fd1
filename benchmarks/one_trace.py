"""What a `flow` trace costs, in plain Hugging Face forward passes of the same prompt and number type.

Goals: a logged answer in 2.2 passes, and 1.3 added to an answer that we generate.
A trace here is all of it: the credits, the graph, its pruning and the six metrics.
The peer is timed twice: as it is usually called, and computing the answer's logits only.
"""

import sys

sys.path.append(sys.path.pop(0))  # or `trace.py` would hide the standard library's `trace`

from dataclasses import replace

import harness
import pandas as pd
import torch

from rag_circuits.models.generation import Response, respond
from rag_circuits.models.loading import DEFAULT_MODEL, load_model
from rag_circuits.models.prompts import Style, build_prompt
from rag_circuits.tracing.structure import graph_metrics
from rag_circuits.tracing.trace import trace


@torch.no_grad()
def main() -> None:
    parser = harness.parser(__doc__, DEFAULT_MODEL)
    parser.add_argument("--tokens", type=int, default=600)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    model = load_model(args.model, dtype=args.dtype)
    logged = harness.example_of_length(model, args.tokens)
    prompt = build_prompt(model.tokenizer, logged)
    ids = torch.tensor([prompt.ids], device=model.network.device)

    def answer(for_tracing: bool) -> Response:
        [(_, response)] = respond(model, [replace(logged, answer=None)], Style(), for_tracing=for_tracing)
        assert isinstance(response, Response)
        return response

    jobs = {
        "forward": lambda: model.hf(ids),
        "lean forward": lambda: model.hf(ids, use_cache=False, logits_to_keep=len(prompt.final) + 1),
        "logged": lambda: graph_metrics(trace(model, prompt).graph),
        "generate": lambda: answer(False),
        "generate and trace": lambda: graph_metrics(trace(model, answer(True)).graph),
    }
    rounds = harness.take_turns(jobs, args.rounds)
    for times in rounds:
        times["added by tracing"] = times["generate and trace"] - times["generate"]
    memory = {}
    for name, job in jobs.items():
        with harness.peak_memory(model) as used:
            job()
        memory[name] = {"peak_gb": used["peak"] / 1e9, "added_gb": (used["peak"] - used["before"]) / 1e9}
    rows = []
    for name in rounds[0]:
        passes, lean, own = (
            harness.spread([times[name] / times.get(peer, 1) for times in rounds])
            for peer in ("forward", "lean forward", "")
        )
        row = {"job": name, "seconds": own["median"], "passes": passes.pop("median"), **passes}
        rows.append({**row, "lean_passes": lean["median"], **memory.get(name, {})})
    about = {"tokens": len(prompt), "rounds": args.rounds, "gap": trace(model, prompt).credit.gap}
    harness.save(pd.DataFrame(rows), args.out, "trace", model, **about)


if __name__ == "__main__":
    main()
