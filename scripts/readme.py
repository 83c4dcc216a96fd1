"""Write the README's headline results from the committed rows. With --check, fail if they are out of date."""

import sys
from pathlib import Path

from rag_circuits.study import headlines

README = Path(__file__).parents[1] / "README.md"
START, END = "<!-- results: written by scripts/readme.py -->", "<!-- end of results -->"
ROWS = {
    "[Does it find the wrong answers that people marked, in RAGTruth's QA test?](nbs/paper/18_risk.ipynb)": (
        headlines.verdicts
    ),
    "[And in model-written support answers, on which it was calibrated?](nbs/paper/18_risk.ipynb)": (
        headlines.knowledge_base_verdicts
    ),
    "[How long does a verdict take?](nbs/guides/10_performance.ipynb)": headlines.check_speed,
    "[Is the top passage the one that matters most?](nbs/paper/08_blame.ipynb)": headlines.top_passage,
    "[Are its sources as good as other tools'?](nbs/paper/08_blame.ipynb)": headlines.sources,
    "[Does the first paper's attention control help?](nbs/paper/06_control.ipynb)": headlines.control,
    "[Does the second paper's router help?](nbs/paper/16_router.ipynb)": headlines.router,
}


def main() -> int:
    table = [("Question", "Our result", "For comparison"), ("---",) * 3]
    table += [(question, *headline()) for question, headline in ROWS.items()]
    lines = [f"| {' | '.join(row)} |" for row in table]
    old = README.read_text(encoding="utf-8")
    new = "\n".join([old[: old.index(START)] + START, *lines, old[old.index(END) :]])
    if "--check" not in sys.argv:
        README.write_text(new, encoding="utf-8")
    elif new != old:
        print("README.md: its results differ from the committed rows; run `make manifest`", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
