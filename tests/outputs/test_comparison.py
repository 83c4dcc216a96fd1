"""Comparing two runs, and the gates, on answers whose verdicts are known."""

import json
from pathlib import Path

import numpy as np
import pytest
from known_answers import known
from markdown_it import MarkdownIt

import rag_circuits as rc
from rag_circuits.cli.main import main
from rag_circuits.core.errors import STOPPED, Failure, InputError
from rag_circuits.explainer.explained_log import Explanations
from rag_circuits.explainer.shown import as_shown
from rag_circuits.outputs.gates import flagged_gate
from rag_circuits.stats.changes import Result, group_change, outcome_of, pair_up, paired_change
from rag_circuits.viewer.overview import Overview

BAD, GOOD = "contradiction", "none"
RELEASED = Path(__file__).parents[1] / "data/releases/1f6dc9b/explanations.jsonl"  # as the release wrote it


@pytest.fixture
def save(chat_tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def save(name, causes, *more, **fields):
        items = [
            known(chat_tokenizer, f"q{n}", own, odd=n % 2 == 1, **fields) for n, own in enumerate(causes)
        ]
        Explanations([*items, *more]).save(name)

    return save


def results(outcomes):
    return [Result(n, str(n), f"Question {n}", outcome) for n, outcome in enumerate(outcomes)]


@pytest.mark.parametrize(
    ("verdict", "cause", "correct", "outcome"),
    [
        ("supported", "incomplete", False, "flagged"),
        ("supported", "conflict", None, "flagged"),
        ("unsupported", "none", True, "sound"),
        ("unsupported", "unknown", None, "flagged"),
        ("refused", "refused", False, "flagged"),
        ("refused", "nothing_retrieved", None, "declined"),
        ("unchecked", "unknown", None, "unjudged"),
        (None, None, None, "unjudged"),
    ],
)
def test_outcomes(verdict, cause, correct, outcome):
    assert outcome_of(verdict, cause, correct) == outcome


def test_answers_pair_by_id_or_else_by_question_and_never_by_their_place_alone():
    old = [("1", "A?"), ("2", "B?"), ("t-7", "C?"), ("4", "D?"), ("x", "E?"), ("y", "E?")]
    new = [("1", " b? "), ("2", "A?"), ("t-7", "C, please?"), ("4", "F?"), ("z", "E?"), ("x", "E?")]
    sides = ([Result(n, *own, "sound") for n, own in enumerate(side)] for side in (old, new))
    pairs, only_old, only_new = pair_up(*sides)
    assert [(a.place, b.place) for a, b in pairs] == [(1, 0), (0, 1), (2, 2), (5, 4), (4, 5)]
    assert [own.question for own in only_old + only_new] == ["D?", "F?"]


@pytest.mark.parametrize(
    ("fixed", "same", "sure"), [(5, 0, False), (6, 0, True), (5, 500, False), (9, 500, True)]
)
def test_a_few_changes_are_never_sure(fixed, same, sure):
    change = group_change(
        results(["flagged"] * fixed + ["sound"] * same), results(["sound"] * (fixed + same))
    )
    assert change.sure == sure and ("too few" in change.finding) != sure


@pytest.mark.parametrize(("size", "fix", "harm"), [(10, 0.2, 0.2), (40, 0.3, 0.05), (150, 0.03, 0.0)])
def test_the_interval_covers_the_true_gain(size, fix, harm):
    rng, covered = np.random.default_rng(0), []
    for _ in range(100):
        moves = rng.choice([1, -1, 0], size, p=[fix, harm, 1 - fix - harm])
        old, new = (results(np.where(moves == own, "flagged", "sound")) for own in (1, -1))
        change = paired_change(zip(old, new, strict=True))
        covered.append(change.low <= fix - harm <= change.high)
    assert np.mean(covered) >= 0.93


def test_one_question_asked_often_is_one_question():
    old, new = ([Result(n, str(n), "Why?", own) for n in range(50)] for own in ("flagged", "sound"))
    change = group_change(old, new)
    assert (change.fixed, change.questions, change.sure) == (50, 1, False)


def test_groups_with_other_questions_are_compared_by_their_shares():
    old = results(["flagged"] * 30 + ["sound"] * 20)
    change = group_change(old, [own._replace(question=f"Other {own.id}", outcome="sound") for own in old])
    assert (change.gain, change.fixed, change.sure) == (0.6, None, True)


def test_compare_lists_what_was_fixed_and_broken(save, capsys):
    save("old", [BAD, BAD, BAD, "invented", GOOD])
    save("new", [GOOD] * 4 + [BAD])
    assert main(["compare", "old", "new", "--out", "diff", "--group-by", "odd", "--fail-if-worse"]) == 0
    assert "5 questions are too few to be sure" in capsys.readouterr().out
    found = json.loads(Path("diff/comparison.json").read_bytes())
    assert [[own["id"] for own in found[name]] for name in ("fixed", "broken")] == [
        ["q0", "q1", "q2", "q3"],
        ["q4"],
    ]
    assert found["version"] == 1 and found["causes"][BAD] == {"old": 3, "new": 1}
    assert found["difference"]["low"] < 0 < found["difference"]["gain"] == 0.6
    assert (
        found["groups"]["true"]["advice"] is None and "Check the model" in found["groups"]["false"]["advice"]
    )
    page = Path("diff/comparison.html").read_text(encoding="utf-8")
    assert page.count('<mark class="rcx-marked">60 days</mark>') == 5
    assert rc.compare("old", "new/explanations.jsonl").fixed == found["fixed"]


def test_the_gate_fails_a_worse_run(save):
    save("old", [GOOD] * 6)
    save("new", [BAD] + [GOOD] * 5)
    save("silent", ["refused"] * 6)
    gate = ["--fail-if-worse", "--out", "diff"]
    assert main(["compare", "old", "new"]) == main(["compare", "old", "old", *gate]) == 0
    assert main(["compare", "old", "new", *gate, "--only-if-sure"]) == 0
    assert main(["compare", "old", "silent", *gate, "--only-if-sure"]) == 3
    assert main(["compare", "old", "new", *gate]) == 3
    assert (
        "rag-circuits: failed" in (summary := Path("diff/summary.md").read_text("utf-8")) and "q0" in summary
    )
    assert main(["compare", "old", "new", "--only-if-sure"]) == 2


def test_what_is_left_out_is_said_and_a_stopped_run_passes_no_gate(save):
    save("old", [GOOD] * 4)
    save("new", [GOOD, "unknown"], Failure(STOPPED, "q2", "What about q2?"))
    found = rc.compare("old", "new")
    assert found.left_out == {"only_old": ["q3"], "only_new": [], "unjudged": ["q1", "q2"], "failed": ["q2"]}
    assert found.pairs == 1 and len(found.notes) == 3 and "stopped" in found.notes[0]
    assert main(["compare", "old", "new", "--fail-if-worse"]) == 3


def test_a_question_stays_text_in_the_page_and_the_summary(save):
    question = "`` @team ![x](y) <img src=x>\n# Big"
    save("old", [GOOD], question=question)
    save("new", [BAD], question=question)
    main(["compare", "old", "new", "--out", "diff"])
    html = MarkdownIt().render(Path("diff/summary.md").read_text(encoding="utf-8"))
    assert "<code>`` @team ![x](y) &lt;img src=x&gt; # Big</code>" in html and "failed" not in html
    assert "<img" not in Path("diff/comparison.html").read_text(encoding="utf-8")


def test_folders_that_cannot_be_compared_get_the_cause(save):
    save("old", [GOOD])
    Path("log.jsonl").write_text('{"question": "Why?"}')
    Path("later.jsonl").write_text('{"version": 2}')
    causes = {
        "absent": "does not exist",
        "log.jsonl": "line 1",
        "later.jsonl": "upgrade",
        RELEASED: "share no id",
    }
    for other, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            rc.compare("old", other)
    with pytest.raises(InputError, match="group by"):
        rc.compare("old", "old", group_by="team")


def test_the_releases_lines_can_be_compared(tmp_path):
    found = rc.compare(RELEASED, RELEASED, tmp_path)
    assert found.pairs and not found.fixed + found.broken


def test_the_flagged_share_is_of_the_checked_answers(chat_tokenizer):
    overview = Overview()
    assert not flagged_gate(overview, 3, 1).passed
    for cause in (BAD, GOOD, GOOD, "refused", "unknown"):
        overview.add(as_shown(known(chat_tokenizer, "q", cause)))
    assert [flagged_gate(overview, 6, limit, 0.5).passed for limit in (0.24, 0.25)] == [False, True]
    assert "leaves out 2 records" in flagged_gate(overview, 6, 0).reason
    assert overview.headline == "In 1 of 4 answers (25%), the model contradicted a passage."


def test_an_answer_that_stays_flagged_is_neither_fixed_nor_broken(save):
    for name, correct in {"wrong": False, "right": True, "ungraded": None}.items():
        save(name, [BAD], correct=correct)
    pairs = [("wrong", "right"), ("right", "wrong"), ("ungraded", "right")]
    assert [rc.compare(*pair).difference.gain for pair in pairs] == [0, 0, 0]
