"Going between token positions and characters."

import pytest

from rag_circuits.core.alignment import TokenMap, answer_map, passage_maps, question_map
from rag_circuits.core.example import Passage
from rag_circuits.core.prompt import Prompt, Region


def prompt_of(pieces, region):
    "A token of the template, and then these."
    passage = 0 if region == Region.PASSAGE else -1
    return Prompt(
        ids=tuple(range(len(pieces) + 1)),
        pieces=("<s>", *pieces),
        regions=(Region.TEMPLATE, *[region] * len(pieces)),
        passage=(-1, *[passage] * len(pieces)),
        n_passages=1,
    )


def test_the_answer_is_placed_as_it_was_logged():
    prompt = prompt_of(["10", " days", "?", " 10", " days"], Region.ANSWER)
    tokens = answer_map(prompt, "\n  10 days\n")
    assert tokens.tokens_in(3, 10) == [4, 5]
    assert tokens.span_of([5]) == (5, 10)
    assert tokens.span_of([1]) == (0, 0), "the reasoning is outside the answer"
    assert tokens.tokens_in(4, 4) == []


def test_every_byte_of_a_character_belongs_to_it():
    tokens = question_map(prompt_of([" 日", "", "", "本", ""], Region.QUESTION), "日本")
    assert tokens.tokens_in(0, 1) == [1, 2, 3]
    assert tokens.tokens_in(1, 2) == [4, 5]
    assert tokens.span_of([5]) == (1, 2)
    assert tokens.token_at(1) == 4
    assert tokens.pieces() == ["日", "", "", "本", ""]


def test_a_title_that_the_text_repeats():
    prompt = prompt_of([" Cork", ":", " Cork", " is", " wet"], Region.PASSAGE)
    title, text = passage_maps(prompt, 0, Passage("Cork is wet", "Cork"))
    assert title.tokens_in(0, 4) == [1]
    assert text.tokens_in(0, 4) == [3]
    assert [*title.positions, *text.positions] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    "logged",
    [
        "Refunds  take\n\n30 days",
        "Refunds take 30 days, or days more in a busy season.",
        "So: Refunds take 30 days",
    ],
)
def test_a_passage_that_the_prompt_changed(logged):
    prompt = prompt_of(["Terms", "\n", "Refunds", " take", " 30", " days"], Region.PASSAGE)
    _, text = passage_maps(prompt, 0, Passage(logged, "Terms"))
    start = logged.index("30")
    assert text.tokens_in(start, start + len("30 days")) == [5, 6]
    assert logged[slice(*text.span_of([5, 6]))].strip() == "30 days"


def test_tokens_that_spell_something_else_are_outside_the_text():
    assert TokenMap.of(["a", " b"]).onto("other words").tokens_in(0, 11) == []
    assert TokenMap.of([]).onto("words").tokens_in(0, 5) == []
