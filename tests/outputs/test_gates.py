"""The gates, the exit statuses and the output folder, on answers whose verdicts are known. No model runs."""

import json
import os
import stat
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from known_answers import known

import rag_circuits as rc
from rag_circuits.cli.main import main
from rag_circuits.core.access import Access
from rag_circuits.core.errors import STOPPED, Failure, InputError
from rag_circuits.core.findings import Conflict, Evidence
from rag_circuits.core.resources import atomic_write
from rag_circuits.explainer.explained_log import Explanations
from rag_circuits.explainer.shown import as_shown
from rag_circuits.outputs.folder import claim_folder
from rag_circuits.outputs.gates import worse_gate
from rag_circuits.outputs.stored import read_lines
from rag_circuits.stats.changes import Result, group_change, outcome_of
from rag_circuits.viewer.overview import Overview

STORED = Path(__file__).parents[1] / "data/releases/2fd79f6/stored"
GOOD, BAD, UNCHECKED, BLANK, UNREADABLE = "none", "contradiction", "unknown", "no_answer", "unreadable"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    umask = os.umask(0o022)
    yield
    os.umask(umask)


@pytest.fixture(scope="module")
def answer(chat_tokenizer):
    made = {}

    def answer(id, cause=GOOD, verdict=None, **example):
        if cause not in made:
            made[cause] = known(chat_tokenizer, "q", cause)
        why = made[cause]
        check = why.diagnosis.check
        if verdict or cause == BLANK:
            check = replace(check, verdict=verdict or "unchecked", spans=())
        return replace(
            why,
            example=replace(why.example, id=id, question=f"What about {id}?", **example),
            diagnosis=replace(why.diagnosis, check=check),
        )

    return answer


@pytest.fixture
def run(capsys):
    def run(words):
        capsys.readouterr()
        status = main(words.split())
        printed = capsys.readouterr()
        return SimpleNamespace(status=status, out=printed.out, errors=printed.err.splitlines())

    return run


@pytest.fixture
def explain(answer, run, monkeypatch):
    "Runs `explain` on a log in which each record's answer is the cause that it is to get."

    def explain_records(records, _):
        for record in records:
            if isinstance(record, Failure):
                yield record
            elif record.answer == "stop":
                raise KeyboardInterrupt
            elif record.answer is None:
                yield answer(record.id, answer=None)
            else:
                yield answer(record.id, record.answer)

    explainer = SimpleNamespace(explain_records=explain_records)
    monkeypatch.setattr("rag_circuits.cli.explain._load", lambda *_: explainer)

    def explain(causes, options="", *, out="out", mode=0o644):
        with Path("log.jsonl").open("w") as log:
            for number, cause in enumerate(causes):
                record = {"id": f"q{number}", "question": "Why?", "passages": ["Because."]}
                if cause:
                    record["answer"] = cause
                print("{" if cause == UNREADABLE else json.dumps(record), file=log)
        Path("log.jsonl").chmod(mode)
        return run(f"explain log.jsonl --out {out} {options}")

    return explain


def modes(folder):
    paths = [Path(folder), *Path(folder).rglob("*")]
    return {path.name: stat.S_IMODE(path.stat().st_mode) for path in paths}


@pytest.mark.parametrize(
    ("verdict", "cause", "correct", "outcome"),
    [
        ("unchecked", "none", True, "unjudged"),
        ("unchecked", "no_answer", None, "flagged"),
        ("supported", "off_question", None, "flagged"),
        ("supported", "missing_citation", True, "flagged"),
        ("refused", "missing_citation", None, "flagged"),
    ],
)
def test_outcomes(verdict, cause, correct, outcome):
    assert outcome_of(verdict, cause, correct) == outcome


@pytest.mark.parametrize("lacking", [BLANK, UNCHECKED, UNREADABLE, "refused"])
def test_a_gate_needs_four_in_five_answered_and_checked(explain, lacking):
    enough = explain([GOOD] * 4 + [lacking], "--max-flagged 1")
    assert enough.status == 0 and "Gate passed" in enough.out
    too_few = explain([GOOD] * 3 + [lacking], "--max-flagged 1")
    assert too_few.status == 3 and "3 of 4 records (75.0%), where 80% are needed" in too_few.out
    assert explain([GOOD] * 3 + [lacking], "--max-flagged 1 --min-checked 75%").status == 0


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ([GOOD] * 5, [GOOD] * 4, "lacks 1 question"),
        ([GOOD] * 9, [GOOD] * 8 + [UNCHECKED], "rose from 0 to 1"),
        ([GOOD] * 8 + [BAD], [GOOD] * 8 + [BLANK], "rose from 0 to 1"),
        ([BAD] * 4, ["refused"] * 4, "answered and checked in the new run: 0 of 4"),
        ([GOOD] + [UNCHECKED] * 3, [GOOD] * 4, "checked in both runs: 1 of 4"),
        ([GOOD], [UNCHECKED], "No question was explained and checked"),
        ([GOOD] * 2, [None] * 2, "lacks 2 answers"),
    ],
)
def test_whatever_may_hide_a_break_fails_the_comparison(explain, run, old, new, reason):
    explain(old, out="old")
    explain(new, out="new")
    compared = run("compare old new --fail-if-worse --only-if-sure --out change")
    assert compared.status == 3 and reason in compared.out
    assert reason in Path("change/summary.md").read_text("utf-8")


def test_more_questions_and_a_mended_record_pass(explain, run):
    explain([GOOD] * 4 + [UNREADABLE], out="old")
    explain([GOOD] * 6 + ["refused"] * 2, out="new")
    assert run("compare old new --fail-if-worse").status == 3
    assert run("compare old new --fail-if-worse --min-checked 0.7").status == 0


@pytest.mark.parametrize("later", [[GOOD, "stop"], ["stop"], [UNREADABLE] * 2, []])
def test_a_folder_whose_latest_run_did_not_finish_passes_no_gate(explain, run, later):
    explain([GOOD] * 2, out="old")
    explain([GOOD] * 2, "--max-flagged 0")
    earlier = Path("out/explanations.jsonl").read_bytes()
    assert explain(later).status != 0
    assert Path("out/explanations.jsonl").read_bytes() == earlier and not Path("out/summary.md").exists()
    for folders in ("old out", "out old", "old out/explanations.jsonl"):
        assert run(f"compare {folders} --fail-if-worse").status == 3
    assert "an earlier run's" in run("compare old out").out
    explain([GOOD] * 2)
    assert run("compare old out --fail-if-worse").status == 0


@pytest.mark.filterwarnings("ignore:no record was explained")
@pytest.mark.parametrize("later", [[], [Failure("empty", "q")], [Failure(STOPPED, "q", "Why?")]])
def test_a_save_that_explained_nothing_passes_no_gate(answer, later):
    for folder in ("old", "new"):
        Explanations([answer("q")]).save(folder)
    assert worse_gate(rc.compare("old", "new")).passed
    Explanations(later).save("new")
    assert not worse_gate(rc.compare("old", "new")).passed
    with pytest.warns(UserWarning, match="did not finish"):
        assert read_lines("new")[0]["error"] is None


@pytest.mark.parametrize(
    "words",
    [
        "explain log.jsonl --out out --judge m",
        "explain log.jsonl --out out --min-checked 0.5",
        "explain log.jsonl --out out --max-flagged 0.1 --min-checked 80",
        "explain log.jsonl --dry-run --max-flagged 0.1",
        "explain log.jsonl --out out --trace none --export json",
        "explain log.jsonl --out out --judge-rate 2",
        "explain missing.jsonl --out out",
        "compare old new --min-checked 0.5",
        "compare old new --out out",
    ],
)
def test_a_wrong_call_exits_with_2_and_writes_nothing(run, words):
    Path("log.jsonl").write_text('{"question": "Why?", "passages": []}')
    called = run(words)
    assert (called.status, len(called.errors)) == (2, 1) and not Path("out").exists()


def test_the_summary_says_when_our_model_wrote_the_answers(explain):
    assert "our model wrote 2 answers" in explain([None] * 2, "--max-flagged 0").out
    for name in ("summary.md", "report.html"):
        assert "our model wrote 2 answers" in Path("out", name).read_text("utf-8")
    assert "our model wrote" not in explain([GOOD]).out


@pytest.mark.parametrize("words", ["check log.jsonl", "explain log.jsonl --out out"])
def test_an_error_that_every_row_shares_is_printed_once(run, words):
    Path("log.jsonl").write_text('{"question": "Why?"}\n' * 50)
    called = run(words)
    [error] = called.errors
    assert called.status == 1 and "line 1:" in error and "the same for the next 49 records" in error


def test_an_error_is_printed_again_after_a_sound_record(run):
    bad = '{"question": "Why?"}\n'
    Path("log.jsonl").write_text(bad + '{"question": "Why?", "passages": []}\n' + bad * 2)
    first, second = run("check log.jsonl").errors
    assert "line 1:" in first and "the same" not in first
    assert "line 3:" in second and "the next 1 record" in second


def test_the_releases_runs_compare_as_they_did_and_the_figures_agree(run):
    change = rc.compare(STORED / "before", STORED / "after", "change")
    assert (len(change.fixed), len(change.broken), change.old["flagged"], change.new["flagged"]) == (
        3,
        1,
        4,
        2,
    )
    assert "3 answers went from flagged to sound" in Path("change/comparison.html").read_text("utf-8")
    assert run(f"compare {STORED}/before {STORED}/after --fail-if-worse --out better").status == 0
    assert run(f"compare {STORED}/after {STORED}/before --fail-if-worse --out worse").status == 3
    assert Path("better/comparison.json").read_bytes() == Path("change/comparison.json").read_bytes()


def test_a_gold_answer_on_one_side_only_changes_nothing(answer):
    graded = replace(answer("a", "incomplete", "supported", gold="More"), correct=False)
    Explanations([graded, answer("b", gold="Right")]).save("old")
    Explanations([answer("a"), answer("b", BAD)]).save("new")
    change = rc.compare("old", "new")
    assert (change.fixed, [pair["id"] for pair in change.broken]) == ([], ["b"])
    assert (change.old["flagged"], change.new["flagged"]) == (0, 1) and "set aside" in change.difference.size
    assert change.causes == {BAD: {"old": 0, "new": 1}, GOOD: {"old": 2, "new": 1}}


@pytest.mark.parametrize("other", ["Question", "Another question"])
def test_a_group_is_no_better_for_having_no_gold_answers(other):
    graded = [
        Result(n, str(n), f"Question {n}", "flagged", "supported", "incomplete", True) for n in range(30)
    ]
    ungraded = [Result(n, str(n), f"{other} {n}", "sound", "supported", "none") for n in range(30)]
    change = group_change(graded, ungraded)
    assert (change.gain, change.without_gold) == (0, True)


@pytest.mark.parametrize(
    ("cause", "action"), [(BLANK, "blank"), ("off_question", "relevance"), ("missing_citation", "citations")]
)
def test_each_fault_has_its_advice(answer, cause, action):
    overview = Overview()
    overview.add(as_shown(answer("q", cause)))
    assert [(advice.key, advice.count) for advice in overview.actions()] == [(action, 1)]
    assert overview.headline.startswith("In 1 of 1") and "no clear cause" not in overview.headline


def test_an_older_document_is_named_though_the_answer_is_sound(answer):
    why = answer("q")
    conflict = Conflict(Evidence(1, 0, 3, "The"), Evidence(0, 0, 6, "Cancel"), stale=0)
    finding = replace(why.diagnosis.finding, conflict=conflict)
    Explanations([replace(why, diagnosis=replace(why.diagnosis, finding=finding))]).save("out")
    page = Path("out/report.html").read_text("utf-8")
    assert "Review “refunds.md”" in page and '"tags":["cause:none","document:refunds.md"]' in page
    assert read_lines("out")[0]["outcome"] == "sound"


def test_untraced_answers_are_written_and_compared(answer):
    why = answer("a")
    untraced = replace(why, credit=None, graph=None, info={"prompt": "short"})
    Explanations([untraced, answer("b", BAD)]).save("new", export="json")
    first, second = read_lines("new")
    assert (first["traced"], first["model"], first["graph_file"]) == (False, None, None)
    assert second["traced"] and second["graph_file"]
    page = Path("new/report.html").read_text("utf-8")
    assert "only the 1 traced answer" in page and "me/toy" in page
    Explanations([why, answer("b", BAD)]).save("old")
    assert rc.compare("old", "new").notes == []


@pytest.mark.parametrize(("log", "folder"), [(0o600, 0o700), (0o640, 0o750), (0o644, 0o755)])
def test_outputs_are_no_more_open_than_the_log(explain, run, log, folder):
    explain([GOOD], "--export json --max-flagged 0", out="runs/out", mode=log)
    run("compare runs/out runs/out --out runs/change")
    written = modes("runs")
    assert [written.pop(name) for name in ("runs", "out", "graphs", "change")] == [folder] * 4
    assert set(written.values()) == {log} and len(written) == 8


def test_a_rerun_widens_no_mode(explain):
    explain([GOOD], "--export json --max-flagged 0", mode=0o600)
    before = modes("out")
    explain([GOOD], "--export json --max-flagged 0")
    assert modes("out") == before
    explain([GOOD, "stop"])
    assert modes("out")["report.partial.html"] == 0o600
    with atomic_write("out/report.html") as draft:
        draft.write_text("new")
    assert modes("out")["report.html"] == 0o600


def test_a_log_is_as_private_as_the_folder_that_hides_it(answer):
    Path("private").mkdir(mode=0o700)
    Path("private/log.jsonl").touch()
    accesses = {
        "outside": Access.of("private/log.jsonl"),
        "folder": Access.of("private"),
        "piped": Access.of("-"),
        "unknown": None,
        "private/inside": Access.of("private/log.jsonl"),
    }
    for folder, access in accesses.items():
        Explanations([answer("q")], access).save(folder)
    assert [modes(folder)["report.html"] for folder in accesses] == [0o600] * 4 + [0o644]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to any group")
def test_the_logs_group_is_not_taken_for_ours(answer):
    Path("log.jsonl").touch(mode=0o640)
    os.chown("log.jsonl", -1, os.getegid() + 1)
    Explanations([answer("q")], Access.of("log.jsonl")).save("out")
    assert modes("out")["report.html"] == 0o600


def test_a_second_run_on_one_folder_is_refused(explain, run, answer):
    explain([GOOD], "--export json")
    before = modes("out")
    with claim_folder(Path("out"), Access()) as first:
        first.draft("draft").touch()
        for second in (explain([BAD]), run("compare out out --out out")):
            [error] = second.errors
            assert second.status == 2 and "another run" in error
        with pytest.raises(InputError, match="another run"):
            Explanations([answer("q")]).save("out")
        assert first.draft("draft").exists()
    assert modes("out") == before and explain([BAD]).status == 0


@pytest.mark.parametrize(
    "damage",
    [
        b'{"id": "q0", "err',
        b"\xff\xfe\x00",
        b"[]",
        b"[" * 100_000,
        b"",
        {"diagnosis": None},
        {"id": 7},
        {"question": ["Why?"]},
        {"answer": None},
        {"spans": [{}]},
        {"model": "mine"},
        {"cause": []},
        {"metadata": None},
        {"version": "one"},
    ],
    ids=lambda damage: str(damage)[:20],
)
def test_a_damaged_folder_gets_one_line_and_keeps_no_passed_summary(run, damage):
    line = json.loads((STORED / "after/explanations.jsonl").read_bytes().splitlines()[0])
    Path("new").mkdir()
    Path("new/explanations.jsonl").write_text(json.dumps(line | {"question": "Which \ud83c?"}))
    assert run("compare new new --fail-if-worse --out change").status == 0
    content = damage if isinstance(damage, bytes) else json.dumps(line | damage).encode()
    Path("new/explanations.jsonl").write_bytes(content)
    compared = run("compare new new --out change")
    assert (compared.status, len(compared.errors)) == (2, 1) and not Path("change/summary.md").exists()
