"""Write the README's headline results from the committed rows. With --check, fail if they are out of date."""

import sys
from pathlib import Path

from rag_circuits.study import headlines

README = Path(__file__).parents[1] / "README.md"
START = "<!-- results: written by scripts/readme.py -->"
END = "<!-- end of results -->"
TERMS = (
    "An [AUROC](nbs/guides/16_glossary.qmd#auroc) is the chance that a score ranks a wrong answer as riskier "
    "than a right one: a coin gets 0.5, and a perfect score gets 1. "
    "[The claims page](nbs/paper/01_claims.ipynb) has the verdict on each claim of the two papers."
)
QUESTIONS = [
    (
        "Does the checker find the errors that people marked in RAGTruth, a public set of RAG answers?",
        "nbs/paper/18_risk.ipynb",
        headlines.verdicts,
    ),
    (
        "And in model-written support answers, on which its threshold was set?",
        "nbs/paper/18_risk.ipynb",
        headlines.knowledge_base_verdicts,
    ),
    ("How long does a verdict take?", "nbs/guides/10_performance.ipynb", headlines.check_speed),
    ("Does a trace find the passage that matters most?", "nbs/paper/08_blame.ipynb", headlines.top_passage),
    ("Is a word's circuit what the model used?", "nbs/paper/22_circuits.ipynb", headlines.circuits),
    (
        "Are its sources as good as those of ContextCite, an attribution package?",
        "nbs/paper/08_blame.ipynb",
        headlines.sources,
    ),
    (
        "Does it help to turn the model's attention toward the question, as Guo et al. propose?",
        "nbs/paper/06_control.ipynb",
        headlines.control,
    ),
    (
        "Can Lathkar's router tell which questions need a costlier retriever? "
        "An 8B model's recorded answers are our substitute for the paper's.",
        "nbs/paper/16_router.ipynb",
        headlines.router,
    ),
]


def main() -> int:
    lines = ["", TERMS, "", "| Question | Our result | For comparison |", "| --- | --- | --- |"]
    for question, page, read in QUESTIONS:
        headline = read("")
        lines.append(f"| [{question}]({page}) | {headline.result} | {headline.comparison} |")

    old = README.read_text(encoding="utf-8")
    before = old[: old.index(START)]
    after = old[old.index(END) :]
    new = "\n".join([before + START, *lines, after])
    if "--check" not in sys.argv:
        README.write_text(new, encoding="utf-8")
    elif new != old:
        print("README.md: its results differ from the committed rows; run `make manifest`", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
