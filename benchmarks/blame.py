"""How often the passage with the largest share is the one whose removal most lowers the response's
log-probability, beside word overlap and raw attention. Goal: 70% for short answers.

Needs the benchmark's questions: RAG_CIRCUITS_DATA, or the hub. Finished questions are kept in the cache.
"""

import harness
import pandas as pd

from rag_circuits.data.questions import load_questions
from rag_circuits.models.loading import DEFAULT_MODEL, load_model
from rag_circuits.models.prompts import Style
from rag_circuits.runs.rows import write_rows
from rag_circuits.study.blame import blame_table, measure_blame
from rag_circuits.tracing.method import Method


def main() -> None:
    parser = harness.parser(__doc__, DEFAULT_MODEL)
    parser.add_argument("--dataset", default="hotpotqa")
    parser.add_argument("--split", default="test")
    parser.add_argument("--questions", type=int, default=100)
    parser.add_argument("--skip", type=int, default=204, help="the first helped to design the method")
    parser.add_argument("--target", default=Method().target)
    parser.add_argument("--passages", type=int, default=4)
    parser.add_argument("--prompts", nargs="+", default=["short", "reasoning"])
    args = parser.parse_args()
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


if __name__ == "__main__":
    main()
