"""The judges, on invented answers."""

import json
import subprocess
import sys

import pytest
from fake_chat import RuleChat
from hypothesis import given, settings
from hypothesis import strategies as st

from rag_circuits.core.errors import ModelError
from rag_circuits.core.example import Example
from rag_circuits.models.chat import Reply
from rag_circuits.models.judge import Judge, contains, is_correct

EITHER = "Which is older, Hesby or Tarnwick?"
_WORDS = ["Ines", "Marlow", "or", "the", "3", "May", "Club", ",", "(", "no", "北", ""]
_TEXT = st.lists(st.sampled_from(_WORDS), max_size=4).map(" ".join)


@pytest.mark.parametrize(
    ("answer", "gold", "question"),
    [
        ("8,211", "8,211 at the 2010 census", "How many live there?"),
        ("8211 people", "8,211", ""),
        ("the CAFÉ São", "Cafe Sao", ""),
        ("4", "four", ""),
        ("third", "3rd", ""),
        ("U.S.", "US", ""),
        ("May 3, 1994", "3 May 1994", ""),
        ("Ines Marlow", "Ines Adelaide Marlow", "Who wrote it?"),
        ("Marlow", "Ines Marlow", "Who wrote it?"),
        ("Hesby", "Hesby, Aulshire", "Where was she born?"),
        ("Dessel", "the Dessel River", ""),
        ("HGW", "Hesby Glass Works", ""),
        (
            "Ines Marlow lived longer.",
            "Ines Adelaide Marlow",
            "Who lived longer, Ines Marlow or Orla Quenby?",
        ),
        ("She was born in Hesby.", "Hesby", "Where was she born?"),
        ("Tarnwick is older than Hesby.", "Tarnwick", EITHER),
        ("No, they are not.", "no", ""),
        ("北辰", "北辰", ""),
        ("?!", "?!", ""),
    ],
)
def test_right(answer, gold, question):
    assert is_correct(answer, [gold], question)


@pytest.mark.parametrize(
    ("answer", "gold", "question"),
    [
        ("", "Hesby", ""),
        ("...", "Hesby", ""),
        ("2010", "8,211 at the 2010 census", "How many live there?"),
        ("1994", "3 May 1994", ""),
        ("4 May 1994", "3 May 1994", ""),
        ("19", "1994", ""),
        ("2", "2 million", ""),
        ("Ines", "Ines Marlow", "Who wrote it?"),
        ("Orla Marlow", "Ines Marlow", "Who wrote it?"),
        ("University", "Hesby University", ""),
        ("not Hesby", "Hesby", ""),
        (
            "Orla Quenby outlived Ines Marlow.",
            "Ines Adelaide Marlow",
            "Who lived longer, Ines Marlow or Orla Quenby?",
        ),
        ("Hesby or Tarnwick", "Tarnwick", EITHER),
        ("Hesby is older than Tarnwick.", "Tarnwick", EITHER),
        ("Yes, but no one knows", "no", ""),
    ],
)
def test_wrong(answer, gold, question):
    assert not is_correct(answer, [gold], question)


def test_an_alias_counts():
    assert is_correct("Gotham", ["New York City", "Gotham"])
    assert not is_correct("Gotham", ["New York City"])


def test_containment_needs_whole_words():
    assert contains("It is in Hesby.", ["hesby"])
    assert not contains("Hesbyton", ["Hesby"])


@settings(derandomize=True, max_examples=1000, deadline=None, database=None)
@given(answer=_TEXT, gold=_TEXT, question=_TEXT)
def test_any_text_gets_a_verdict_and_matches_itself(answer, gold, question):
    assert is_correct(answer, [gold], question) in (True, False)
    assert is_correct(answer, [answer], question) or not answer.strip()


def pairs(*answers):
    return [(answer, Example("q", "Where?", gold="Leeds")) for answer in answers]


def echoing(request):
    "A judge's model that replies with the candidate, and fails on one that starts with `!`."
    text = json.loads(request.messages[-1][1])["candidate"]
    return Reply(problem=f"refused {text}") if text.startswith("!") else text


@pytest.mark.parametrize("count", [1, 20])
@pytest.mark.parametrize(
    ("reply", "cause"), [(Reply(problem="no such region"), "no such region"), ("Sure!", "replied 'Sure!'")]
)
def test_a_judge_whose_every_request_fails_stops_with_the_cause(empty_cache, count, reply, cause):
    asked = pairs(*map(str, range(count)))
    with pytest.raises(ModelError, match=f"{count} of {count} answers.*{cause}"):
        Judge(RuleChat(lambda _: reply))(asked)
    assert Judge(RuleChat(lambda _: "Yes"))(asked) == [True] * count


def test_a_few_failed_grades_are_counted_and_asked_again(empty_cache):
    asked = pairs("Yes", "!long", "No.", "Maybe")
    with pytest.warns(UserWarning, match="2 of 4 answers.*refused !long"):
        assert Judge(RuleChat(echoing))(asked) == [True, None, False, None]
    with pytest.warns(UserWarning, match="2 of 4 answers"):  # a resumed run, whose only requests fail
        assert Judge(RuleChat(echoing))(asked) == [True, None, False, None]
    mended = RuleChat(lambda _: "yes")
    assert Judge(mended)(asked) == [True, True, False, True] and len(mended.asked) == 2


def test_a_judge_that_has_worked_stops_only_when_many_fail_at_once(empty_cache):
    judge = Judge(RuleChat(echoing))
    assert judge([]) == [] and judge([("Yes", Example("q", "No gold?"))]) == [None]
    assert judge(pairs("Yes")) == [True]
    with pytest.warns(UserWarning, match="1 of 1 answers"):
        assert judge(pairs("!")) == [None]
    with pytest.raises(ModelError, match="12 of 12 answers"):
        judge(pairs(*(f"!{n}" for n in range(12))))


def test_grading_by_rules_loads_no_torch():
    code = "import sys, rag_circuits.models.judge; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
