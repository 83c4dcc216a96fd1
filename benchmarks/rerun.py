"""Answer and trace committed questions again, from an empty cache, and compare with their stored rows.

In the recorded number type every answer's hash must match, and every measure must be within TOLERANCE of its
spread over the reference rows; otherwise the exit status is 1. With another --dtype it only reports.
Needs the reference run's benchmark files in RAG_CIRCUITS_DATA.
"""

import os
import sys
from tempfile import TemporaryDirectory

import harness

from rag_circuits.datasets.questions import load_questions
from rag_circuits.models.loading import load_model
from rag_circuits.models.prompts import Style
from rag_circuits.report.agreement import run_agreement
from rag_circuits.study.results import load_results
from rag_circuits.study.survey import survey
from rag_circuits.tracing.method import Method

TOLERANCE = 0.05  # of a standard deviation


def main() -> int:
    parser = harness.parser(__doc__, "")
    parser.add_argument("--dataset", default="hotpotqa")
    parser.add_argument("--questions", type=int, default=20)
    args = parser.parse_args()
    stored = load_results("", name := f"structure_{args.dataset}")
    about = stored.attrs[name]
    model = load_model(args.model or about["model"], dtype=args.dtype or about["dtype"])
    asked = {name: about[name] for name in ("split", "context", "passages", "seed")}
    examples = load_questions(args.dataset, n=args.questions, **asked)
    if model.revision != about["revision"] or not {e.id for e in examples} <= set(stored["id"]):
        sys.exit("these weights or questions are not those of the committed rows")
    with TemporaryDirectory() as os.environ["RAG_CIRCUITS_CACHE"]:
        again = survey(model, examples, Style(**about["style"]), Method(**about["method"]))
    counts, rows = run_agreement(again, stored)
    harness.save(rows, args.out, "rerun", model, **counts, recorded_dtype=about["dtype"], tolerance=TOLERANCE)
    agrees = counts["same_answers"] == len(examples) and rows["largest"].max() <= TOLERANCE
    return int(model.identity["dtype"] == about["dtype"] and not agrees)


if __name__ == "__main__":
    sys.exit(main())
