"""Write the README's headline results from the committed rows. With --check, fail if they are out of date."""

import sys
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from rag_circuits.report.confabulation import SPIKE, arm_contrast, lead, scores_of
from rag_circuits.report.detection import detector_table, repair_table, verdict_scores
from rag_circuits.report.routing import control_table
from rag_circuits.report.structure import mean_auroc
from rag_circuits.study.blame import blame_table, sentence_table
from rag_circuits.study.escalation import decided
from rag_circuits.study.results import by_question, load_answers, load_results

README = Path(__file__).parents[1] / "README.md"
START, END = "<!-- results: written by scripts/readme.py -->", "<!-- end of results -->"
Headline = tuple[str, str, str, str]  # the question with its page, our result, the setting, the method


def setting(rows: pd.DataFrame, graph: str | None = None, judge: str | None = None) -> str:
    about = next(iter(rows.attrs.values()))
    method = about.get("method", about)
    graph = graph or (f"`{method['graph']}` on {method['basis']}" if "graph" in method else "no graph")
    judge = judge or about.get("judge", "offline judge").rstrip(" 0123456789")
    return f"{about['model'].split('/')[-1].removesuffix('-Instruct')}; {graph}; {judge}"


def tool() -> Iterator[Headline]:
    rows = load_results("", "blame_*")
    right = blame_table(rows).set_index(["prompt", "score"])["right"]
    found = [
        f"{right[prompt, 'share']:.0%} of {name} (word overlap: {right[prompt, 'overlap'].value:.0%})"
        for prompt, name in {"reasoning": "reasoned answers", "short": "short ones"}.items()
    ]
    question = "[The top share is the passage whose removal hurts most](nbs/paper/08_blame.ipynb)"
    yield question, "; ".join(found), setting(rows, judge="no judge"), "ours"
    rows = load_results("", "benchmarks/sentences_*")
    times = sentence_table(rows).set_index("measure").iloc[:, -1]
    found = f"{times['seconds, after generating']:.1f} times faster, with {times['drop, top 3 removed']:.0%}"
    question = "[Beside ContextCite's method](nbs/paper/08_blame.ipynb)"
    yield question, f"{found} of its drop at 3 sentences", setting(rows, judge="no judge"), "ours"
    rows = load_results("", "verdicts_qa")
    own = verdict_scores(rows)
    found = f"AUROC {own['AUROC']:.2f} (counting new words: {own['AUROC of new words'].value:.2f}); "
    found += f"answer F1 {own['answer F1']:.2f}; span F1 {own['span F1']:.2f}"
    found += f"; on {len(rows)} of RAGTruth's 900 QA test answers"
    question = "[Verdicts find large models' unsupported answers and words](nbs/paper/18_risk.ipynb)"
    yield question, found, setting(rows, "no graph", "RAGTruth's annotators"), "ours"
    rows = load_results("", "repair_*")
    [(_, n, fixed, broken, gain)] = repair_table(rows, ["escalate right"], [""]).to_numpy()
    found = f"fixes {fixed} of {n} answers and breaks {broken}; accuracy {gain:+.2f}"
    question = "[Repair by always escalating](nbs/paper/19_repair.ipynb)"
    yield question, found, setting(rows, "no graph"), "ours"


def first_paper() -> Iterator[Headline]:
    rows = load_results("", "structure_*")
    found = f"AvgDeg's AUROC is {mean_auroc(rows, 'avg_deg', adjusted=True):.2f}, adjusted for length"
    question = "[Correct answers have denser graphs](nbs/paper/02_structure.ipynb)"
    yield question, found, setting(rows), "Guo et al."
    scores = load_results("", "detection")
    own = scores[scores["detector"].isin(["graph transformer", "ours"])]
    areas = detector_table(own, "folds").set_index("detector")["mean"]
    found = f"AUROC {areas['graph transformer']:.2f} (our linear detector: {areas['ours'].value:.2f})"
    question = "[A graph transformer detects wrong answers](nbs/paper/05_detection.ipynb)"
    yield question, found, setting(scores), "Guo et al."
    rows = load_results("", "control")
    [own] = control_table(rows, ["all three"]).to_dict("records")
    found = f"fixes {own['fixed']} of {own['N']} answers and breaks {own['broken']}; "
    found += f"accuracy {own['gain']:+.2f} (the paper: +0.05)"
    question = "[Attention control raises accuracy](nbs/paper/06_control.ipynb)"
    yield question, found, setting(rows, "no graph"), "Guo et al."


def second_paper() -> Iterator[Headline]:
    rows, method = load_answers("", "injection_3hop"), "Lathkar, reconstructed"
    spike = arm_contrast(rows, SPIKE)
    found = f"{spike.value:+.2f} [{spike.low:+.2f}, {spike.high:+.2f}], N = {spike.n}; the paper has +0.043"
    yield "[One injected fact raises PHC](nbs/paper/14_injection.ipynb)", found, setting(rows), method
    rows = load_answers("", "escalation_*")
    routed = decided(by_question(rows), load_results("", "routers"))
    scores = scores_of(routed)
    found = f"{scores['gap closed']:.0%} of the gap, by escalating {scores['escalated']:.0%} of questions; "
    found += f"{lead(routed, 1).value:+.3f} F1 against always escalating"
    question = "[A learned router closes the oracle's gap](nbs/paper/16_router.ipynb)"
    yield question, found, setting(rows, judge="token F1"), method


def joint_study() -> Iterator[Headline]:
    rows = load_answers("", "joint_sweep")
    left = arm_contrast(rows, {("gold", 2): 1, ("gold", 0): -1}, "passage_share")
    relevant = arm_contrast(rows, {("gold", 1): 1, ("irrelevant", 1): -1}, "fact_share")
    found = f"two facts change the passages' share by {left:+.2f}; "
    found += f"a true fact's share less an irrelevant one's is {relevant:+.3f}"
    question = "[Injected facts take credit from the passages](nbs/paper/21_joint.ipynb)"
    yield question, found, setting(rows, "`flow` on neurons", "no judge"), "ours; injection reconstructed"


def main() -> int:
    table = [("Claim", "Our result, with its 95% interval", "Model; graph; judge", "Method"), ("---",) * 4]
    table += [*tool(), *first_paper(), *second_paper(), *joint_study()]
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
