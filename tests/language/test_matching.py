"""One matcher, which compares values."""

import pytest

from rag_circuits.language.markup import citations_in
from rag_circuits.language.matching import contains, gives, holds
from rag_circuits.language.words import read_words


@pytest.mark.parametrize("match", [contains, gives, holds])
@pytest.mark.parametrize(
    ("text", "answer", "same"),
    [
        ("Keep it at -20 °C.", "20 °C", False),
        ("Keep it at 20 °C.", "-20 °C", False),
        ("Keep it at −20 °C.", "-20 °C", True),
        ("Take 5 g.", "5 mg", False),
        ("Wait two weeks.", "14 days", True),
        ("Grinders: 30 days.", "14 days", False),
        ("It is 114 wide.", "14", False),
        ("It is in Zürich.", "Zurich", True),
        ("北辰在上海开业。", "上海", True),
        ("Anything.", "[1]", False),
    ],
)
def test_every_call_agrees_on_values(match, text, answer, same):
    assert match(text, answer) is same


def test_a_time_inside_a_timestamp_is_a_time():
    [clock] = read_words("7:15 am")
    assert any(map(clock.same, read_words("2025-12-06T07:15:00Z")))


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ("Dessel[2][1].", [2, 1]),
        ("[1, 3] and [5-6]", [1, 3, 5, 6]),
        ("(Passages 1 and 2) [Source 4]【7】", [1, 2, 4, 7]),
        ("As passage 2 says.", [2]),
        ("In [2019], `a[3]` and [sic].", []),
    ],
)
def test_reading_citations(text, numbers):
    assert [cited.number for cited in citations_in(text)] == numbers


@pytest.mark.parametrize(
    ("text", "hours"),
    [("9:0-17:0", [9, 17]), ("9:30-17:0", [9.5, 17]), ("11:0-22:30", [11, 22.5]), ("They won 2:0.", [])],
)
def test_minutes_of_one_digit_are_a_time_only_in_a_range(text, hours):
    values = [word.value for word in read_words(text) if word.value]
    assert [value.number for value in values if value.measure == "clock"] == hours
