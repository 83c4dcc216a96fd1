"""How often the passage with the largest share is the one whose removal most lowers the response's
log-probability, beside word overlap and raw attention. Goal: 70% for short answers.

With --sentences: the trace against ContextCite's method, on the passages' sentences. Goal: 25 times faster,
with 90% of its drop in log-probability when the top sentences are removed.

Needs the benchmark's questions: RAG_CIRCUITS_DATA, or the hub. Finished questions are kept in the cache.
"""

import argparse

import harness
import pandas as pd
from context_cite import measure_sentences

from rag_circuits.data.questions import load_questions
from rag_circuits.models.loading import DEFAULT_MODEL, load_model
from rag_circuits.models.prompts import Style
from rag_circuits.runs.rows import write_rows
from rag_circuits.study.blame import blame_table, measure_blame, sentence_table
from rag_circuits.tracing.method import Method


def by_sentence(args: argparse.Namespace) -> None:
    n, passages = args.skip + (args.questions or 30), args.passages or 3
    examples = load_questions(args.dataset, split=args.split, n=n, passages=passages)[args.skip :]
    model, style = load_model(args.model, dtype=args.dtype), Style(prompt=args.prompts[0])
    rows = measure_sentences(model, examples, style, Method(target=args.target), args.ablations)
    about = {**rows.attrs["provenance"], "split": args.split, "skip": args.skip, "passages": passages}
    harness.save(rows, args.out, "sentences", model, **about)
    print(sentence_table(rows).to_string(index=False))


def by_passage(args: argparse.Namespace) -> None:
    args.questions, args.passages = args.questions or 100, args.passages or 4
    n, method = args.skip + args.questions, Method(target=args.target)
    examples = load_questions(args.dataset, split=args.split, n=n, passages=args.passages)[args.skip :]
    model, parts = load_model(args.model, dtype=args.dtype), []
    for prompt in args.prompts:
        parts.append(rows := measure_blame(model, examples, Style(prompt=prompt), method))
        provenance = {
            **rows.attrs["provenance"],
            "split": args.split,
            "skip": args.skip,
            "passages": args.passages,
        }
        write_rows(args.out / f"blame_{prompt}.parquet", rows, provenance)
    print(blame_table(pd.concat(parts)).to_string(index=False), f"Rows: {args.out}", sep="\n")


def main() -> None:
    parser = harness.parser(__doc__, DEFAULT_MODEL)
    parser.add_argument("--dataset", default="hotpotqa")
    parser.add_argument("--split", default="test")
    parser.add_argument("--questions", type=int, help="default: 100, or 30 with --sentences")
    parser.add_argument("--skip", type=int, default=204, help="the first helped to design the method")
    parser.add_argument("--target", default=Method().target)
    parser.add_argument("--passages", type=int, help="default: 4, or 3 with --sentences")
    parser.add_argument("--prompts", nargs="+", default=["short", "reasoning"])
    parser.add_argument("--sentences", action="store_true", help="against ContextCite, on the first prompt")
    parser.add_argument("--ablations", type=int, default=64)
    args = parser.parse_args()
    (by_sentence if args.sentences else by_passage)(args)


if __name__ == "__main__":
    main()
