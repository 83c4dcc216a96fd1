"""Passages conflict only about the same thing, and the older one is named."""

import pytest

from rag_circuits.checking.conflicts import find_conflict
from rag_circuits.checking.editions import older
from rag_circuits.checking.reading import read_answer
from rag_circuits.core.example import Example, Passage
from rag_circuits.models.entailment import entail

RULE = "Unused leave of up to {} days may be carried over."


def conflict(answer, question, *passages):
    return find_conflict(read_answer(Example("1", question, passages), answer), entail)


@pytest.mark.parametrize(
    ("other", "disagree"),
    [("Entry to the museum costs 15 euros.", True), ("Entry to the zoo costs 15 euros.", False)],
)
def test_passages_conflict_only_about_the_same_subject(other, disagree):
    said = "Entry to the museum costs 12 euros."
    found = conflict(said, "What does the museum cost?", Passage(other), Passage(said))
    assert (found and (found.followed.passage, found.other.passage)) == ((1, 0) if disagree else None)


@pytest.mark.parametrize(
    ("titles", "question", "disagree"),
    [
        (("Annual leave: United Kingdom", "Annual leave: Germany"), "How much leave carries over?", False),
        (("Leave on Grade A", "Leave on Grade B"), "How much leave carries over?", False),
        (("Interns", "Managers"), "How much leave do interns carry over?", False),
        (("Leave, v2", "Leave, v3"), "How much leave carries over under v2?", False),
        (("Leave (updated May 2025)", "Leave (2022, archived)"), "How much leave carries over?", True),
        (("Leave policy", "Leave (superseded)"), "How much leave carries over?", True),
        (("Leave: UK", "Leave: Germany (archived)"), "How much leave carries over?", False),
        (("Leave: Old Town office", "Leave: Harbour office"), "How much leave carries over?", False),
        (("Leave (new)", "Leave (old)"), "How much leave carries over?", True),
        (("Parental leave", "Retirement leave"), "How much leave carries over?", False),
        (("Handbook", "FAQ, 2021"), "How much leave carries over?", True),
        (("Boarding", "House sitting"), "How much leave carries over?", False),
    ],
)
def test_chunks_that_differ_in_scope_do_not_conflict(titles, question, disagree):
    passages = [Passage(f"{title}\n{RULE.format(days)}") for title, days in zip(titles, (5, 10), strict=True)]
    assert bool(conflict("You may carry over 5 days.", question, *passages)) is disagree


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            Passage("", "Limits (last updated March 2025)"),
            Passage("", "Limits (last updated September 2025)"),
        ),
        (Passage("", "Limits, December 2024"), Passage("", "Limits, January 2025")),
        (Passage("", "Limits v2.9"), Passage("", "Limits v2.10")),
        (Passage("", source="pricing-2023.md"), Passage("", source="pricing.md")),
        (
            Passage("", metadata={"updated_at": "2025-03-01"}),
            Passage("", metadata={"updated_at": "2025-11-01"}),
        ),
        (Passage("", "Limits (retired)"), Passage("", "Limits")),
        (Passage("", "Limits, discontinued"), Passage("", "Limits")),
        (Passage("", source="pricing-old.md"), Passage("", source="pricing.md")),
        (Passage("Archived: it is 30 days."), Passage("It is 14 days.")),
    ],
)
def test_the_older_passage(old, new):
    assert (older(old, new, entail), older(new, old, entail), older(new, new, entail)) == (0, 1, None)
