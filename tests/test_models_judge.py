"""The offline judge, on invented answers."""

import pytest

from rag_circuits.models.judge import contains, is_correct

EITHER = "Which is older, Hesby or Tarnwick?"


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
        ("Hesby or Tarnwick", "Tarnwick", EITHER),
        ("Hesby is older than Tarnwick.", "Tarnwick", EITHER),
        ("Yes, but no one knows", "no", ""),
    ],
)
def test_wrong(answer, gold, question):
    assert not is_correct(answer, [gold], question)


def test_an_alias_counts():
    assert is_correct("NYC", ["New York City", "NYC"])
    assert not is_correct("NYC", ["New York City"])


def test_containment_needs_whole_words():
    assert contains("It is in Hesby.", ["hesby"])
    assert not contains("Hesbyton", ["Hesby"])
