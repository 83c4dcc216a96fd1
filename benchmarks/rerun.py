"""Answer and trace committed questions again, from an empty cache, and compare with their stored rows.

In the recorded number type every answer's hash must match, and every measure must be within TOLERANCE of its
spread over the reference rows; otherwise the exit status is 1. With another --dtype it only reports.
Needs the reference run's benchmark files in RAG_CIRCUITS_DATA.
"""

import os
import sys
from tempfile import TemporaryDirectory

import harness
import pandas as pd

from rag_circuits.data.questions import load_questions
from rag_circuits.metrics.structure import SIX
from rag_circuits.models.loading import load_model
from rag_circuits.models.prompts import Style
from rag_circuits.study.results import load_results
from rag_circuits.study.survey import survey
from rag_circuits.tracing.method import Method

TOLERANCE = 0.05  # of a standard deviation
MEASURES = [*(metric.name for metric in SIX), "passage_share", "question_share", "log_prob"]


def main() -> int:
    parser = harness.parser(__doc__, "")
    parser.add_argument("--dataset", default="hotpotqa")
    parser.add_argument("--questions", type=int, default=20)
    args = parser.parse_args()
    stored = load_results("", name := f"structure_{args.dataset}")
    about = stored.attrs[name]
    model = load_model(args.model or about["model"], dtype=args.dtype or about["dtype"])
    asked = {name: about[name] for name in ("split", "passages", "seed")}
    examples = load_questions(args.dataset, n=args.questions, **asked)
    if model.revision != about["revision"] or not {e.id for e in examples} <= set(stored["id"]):
        sys.exit("these weights or questions are not those of the committed rows")
    with TemporaryDirectory() as os.environ["RAG_CIRCUITS_CACHE"]:
        again = survey(model, examples, Style(**about["style"]), Method(**about["method"])).set_index("id")
    before = stored.set_index("id").loc[again.index]
    same = again["answer_hash"] == before["answer_hash"]
    gaps = (again[MEASURES] - before[MEASURES])[same].abs() / stored[MEASURES].std()
    rows = pd.DataFrame({"measure": MEASURES, "median": gaps.median(), "largest": gaps.max()})
    counts = {"questions": len(examples), "same_answers": int(same.sum()), "recorded_dtype": about["dtype"]}
    counts["same_verdicts"] = int((again["correct"].astype(str) == before["correct"].astype(str)).sum())
    harness.save(rows, args.out, "rerun", model, **counts, tolerance=TOLERANCE)
    agrees = same.sum() == len(examples) and gaps.max().max() <= TOLERANCE
    return int(model.identity["dtype"] == about["dtype"] and not agrees)


if __name__ == "__main__":
    sys.exit(main())
