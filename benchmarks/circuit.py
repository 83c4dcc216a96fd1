"""What a word's circuit costs at about 2,000 tokens, in plain Hugging Face forward passes of the same tokens.

Goal: at most 4 passes. All of `why.circuit` is timed, from nothing: it runs the prompt again, finds the
circuit, and measures its cheaper nodes. The answers are logged ones, each a sentence that gives a sibling
passage's value. Other families' passages fill the context.
"""

import os
from dataclasses import replace
from functools import partial
from tempfile import TemporaryDirectory

import harness
import pandas as pd
import torch

import rag_circuits as rc
from rag_circuits.datasets.siblings import load_siblings
from rag_circuits.models.loading import DEFAULT_MODEL, Model
from rag_circuits.models.prompts import build_prompt


def filled(model: Model, example: rc.Example, tokens: int) -> rc.Example:
    others = dict.fromkeys(passage for other in load_siblings("development") for passage in other.passages)
    more = dict.fromkeys(passage for other in load_siblings()[::-1] for passage in other.passages)
    example = replace(example, answer=f"According to the documents, it is {example.metadata['rivals'][0]}.")
    for passage in [*others, *more]:
        if len(build_prompt(model.tokenizer, example)) >= tokens:
            break
        example = replace(example, passages=(passage, *example.passages))
    return example


@torch.no_grad()
def timed(model: Model, example: rc.Example) -> dict[str, float]:
    why = rc.explain(model, example.question, example.passages, answer=example.answer, fast=True)
    ids = torch.tensor([why.credit.prompt.ids], device=model.network.device)
    circuit = partial(why.circuit, example.metadata["rivals"][0], against=example.gold)
    forward = harness.seconds(partial(model.hf, ids, logits_to_keep=1))
    seconds = harness.seconds(lambda: circuit().diagram)
    return {
        "tokens": ids.shape[1],
        "seconds": seconds,
        "forward_seconds": forward,
        "passes": seconds / forward,
    }


def main() -> None:
    parser = harness.parser(__doc__, DEFAULT_MODEL)
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--answers", type=int, default=2)
    args = parser.parse_args()
    model = rc.load_model(args.model, dtype=args.dtype)
    examples = load_siblings()[::4][: args.answers]
    with TemporaryDirectory() as os.environ["RAG_CIRCUITS_CACHE"]:
        timed(model, filled(model, examples[0], 0))  # warms both up
        rows = [timed(model, filled(model, example, args.tokens)) for example in examples]
    harness.save(pd.DataFrame(rows), args.out, "circuit", model)


if __name__ == "__main__":
    main()
