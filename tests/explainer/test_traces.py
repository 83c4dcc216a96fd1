"""Which answers are traced. The verdict never depends on it."""

import json

import pytest

import rag_circuits as rc
from rag_circuits.cli.main import main
from rag_circuits.core.errors import InputError

RECORD = {"question": "How many cars does the ferry take?", "passages": ["The ferry takes 90 cars."]}
LOG = [RECORD | {"answer": answer} for answer in ("The ferry takes 90 cars.", "The ferry takes 60 cars.", "")]


@pytest.mark.parametrize(
    ("trace", "traced"),
    [("all", [True, True, False]), ("flagged", [False, True, False]), ("none", [False] * 3)],
)
def test_the_verdicts_are_the_same_whatever_is_traced(tiny_chat, tmp_path, trace, traced):
    explained = rc.explain_log(tiny_chat, LOG, trace=trace)
    assert [why.traced for why in explained] == traced
    assert [why.verdict for why in explained] == ["supported", "contradicted", "unchecked"]
    assert [why.outcome for why in explained] == ["sound", "flagged", "flagged"]
    assert [why.passages[0].share is not None for why in explained] == traced
    assert [each.verdict for each in explained[1].sentences] == ["contradicted"]
    assert ("was not traced" in explained[0]._repr_html_()) == (not traced[0])
    assert "supported" in repr(explained[0])
    explained.save(tmp_path)
    assert (tmp_path / "report.html").is_file()


def test_with_no_trace_the_command_loads_no_language_model(tmp_path):
    log = tmp_path / "log.jsonl"
    log.write_text("\n".join(map(json.dumps, LOG)))
    assert (
        main(["explain", str(log), "--out", str(tmp_path / "out"), "--trace", "none", "--model", "./absent"])
        == 0
    )
    lines = [json.loads(line) for line in (tmp_path / "out/explanations.jsonl").read_text().splitlines()]
    assert [line["cause"] for line in lines] == ["none", "contradiction", "no_answer"]
    assert all(line["model"] is None for line in lines)


def test_a_context_too_long_to_trace_keeps_its_verdict(tiny_chat):
    passages = [f"Hall {n} has a blue door and {n} pegs." for n in range(200)] + RECORD["passages"]
    why = rc.explain(tiny_chat, RECORD["question"], passages, answer="The ferry takes 60 cars.")
    assert why.verdict == "contradicted" and not why.traced and "not traced" in why.notes[0]
    with pytest.raises(InputError, match="was not traced"):
        why.verify()


@pytest.mark.parametrize("options", [{"trace": "some"}, {"trace": "none", "verify": True}, {"judge_rate": 2}])
def test_options_that_cannot_work_are_refused(options):
    with pytest.raises(InputError):
        rc.Explainer("./absent", **options)
