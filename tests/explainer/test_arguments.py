"""The arguments of `rc.explain` mean what the same fields of a log mean."""

import pytest

from rag_circuits.core.errors import InputError
from rag_circuits.core.example import Passage, Turn
from rag_circuits.explainer.arguments import example_of
from rag_circuits.logs.fields import as_example

GIVEN = {"question": "Which river?", "passages": ["It is on the Dessel."]}
SENT = [{"role": "user", "content": "It is on the Dessel.\nWhich river?"}]


@pytest.mark.parametrize(
    "changes",
    [
        {"passages": None},
        {"passages": [{"page_content": "Text", "url": "a.md", "rank": "2"}, Passage("More")]},
        {"answer": 42, "gold": ["Dessel", " ", "N/A", "the Dessel"], "system": "Be brief."},
        {"history": [("Hi", "Hello"), {"human": "And?", "ai": "So."}, {"role": "user", "content": "Well"}]},
        {"history": None, "gold": "n/a"},
        {"messages": SENT},
        {"messages": SENT[0]["content"]},
        {"messages": [*SENT, {"role": "assistant", "content": "The Dessel"}]},
        {"question": None, "messages": [{"role": "user", "content": "Which river?"}]},
    ],
)
def test_an_argument_is_read_as_a_logs_field_is(changes):
    assert example_of(**GIVEN | changes) == as_example(GIVEN | changes, "1")


def test_turns_and_tuples_are_taken_as_they_are():
    history = (Turn("user", "Hi"), Turn("assistant", "Hello"))
    example = example_of(**GIVEN, history=history, gold=("Dessel", "Aul"))
    assert (example.history, example.golds) == (history, ("Dessel", "Aul"))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"question": None}, "the question must be text"),
        ({"answer": ["Aul"]}, "the answer must be text"),
        ({"gold": {"text": "Aul"}}, "a gold answer must be text"),
        ({"history": [Turn("system", "Hi")]}, "role must be"),
    ],
)
def test_a_wrong_argument_is_named(changes, cause):
    with pytest.raises(InputError, match=cause):
        example_of(**GIVEN | changes)
