"""What explaining a real long answer costs, in plain Hugging Face forward passes of the same tokens.

Goals: 3.0 passes, and 2.0 with --fast, whatever the number of sentences.
All of `explain` is timed, from an empty cache to the written report: both models, the checker and the graph.
The answers are RAGTruth's, from RAG_CIRCUITS_DATA. No two have the same passages, so none shares a prefix.
"""

import sys

sys.path.append(sys.path.pop(0))  # or this file would hide the standard library's `trace`

import os
from functools import partial
from tempfile import TemporaryDirectory

import harness
import pandas as pd
import torch

from rag_circuits.checking.windows import sentences_in
from rag_circuits.core.example import Example
from rag_circuits.datasets.labelled import load_ragtruth
from rag_circuits.explainer.explained_log import Explanations
from rag_circuits.explainer.explainer import Explainer
from rag_circuits.models.loading import DEFAULT_MODEL, Model, load_model
from rag_circuits.models.prompts import build_prompt
from rag_circuits.study.verdicts import explained

GROUPS = {"1 to 3": 3, "4 to 8": 8, "9 or more": float("inf")}  # by the most sentences in an answer


def answers(each: int) -> dict[str, list[Example]]:
    found: dict[str, list[Example]] = {name: [] for name in GROUPS}
    for example in {example.group: example for example in load_ragtruth("qa", "train")}.values():
        sentences = len(sentences_in(example.answer or ""))
        found[next(name for name, most in GROUPS.items() if sentences <= most)].append(example)
    return {name: examples[:each] for name, examples in found.items()}


def explain(model: Model, example: Example, *, fast: bool) -> None:
    with TemporaryDirectory() as folder:
        os.environ["RAG_CIRCUITS_CACHE"] = f"{folder}/cache"
        Explanations(explained(Explainer(model, fast=fast), [example])).save(f"{folder}/report")


@torch.no_grad()
def timed(model: Model, example: Example) -> dict[str, float]:
    ids = torch.tensor([build_prompt(model.tokenizer, example).ids], device=model.network.device)
    jobs = {
        "default": partial(explain, model, example, fast=False),
        "forward": partial(model.hf, ids),
        "fast": partial(explain, model, example, fast=True),
    }
    return {"tokens": ids.shape[1], **{name: harness.seconds(job) for name, job in jobs.items()}}


def main() -> None:
    parser = harness.parser(__doc__, DEFAULT_MODEL)
    parser.add_argument("--answers", type=int, default=6, help="in each group of lengths")
    args = parser.parse_args()
    model, chosen = load_model(args.model, dtype=args.dtype), answers(args.answers)
    timed(model, chosen["4 to 8"][0])  # loads the checker, and warms both up
    times = {name: pd.DataFrame(timed(model, example) for example in own) for name, own in chosen.items()}
    rows = [
        {
            **{"mode": mode, "sentences": name, "answers": len(own), "tokens": round(own["tokens"].mean())},
            "passes": own[mode].sum() / own["forward"].sum(),
            "low": (own[mode] / own["forward"]).min(),
            "high": (own[mode] / own["forward"]).max(),
            "answers_an_hour": round(3600 / own[mode].mean()),
        }
        for mode in ("default", "fast")
        for name, own in (times | {"all": pd.concat(times.values())}).items()
    ]
    harness.save(pd.DataFrame(rows), args.out, "explain", model)


if __name__ == "__main__":
    main()
