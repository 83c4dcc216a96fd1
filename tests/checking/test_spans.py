"""The evidence beside some wrong words is the fact that says what belongs in their place."""

import pytest

from rag_circuits.checking.reading import read_answer
from rag_circuits.checking.spans import with_evidence
from rag_circuits.core.example import Example, Passage
from rag_circuits.core.findings import Span


@pytest.mark.parametrize(
    ("passage", "question", "answer", "wrong", "evidence"),
    [
        (
            "You may cancel a ferry booking online. A refund is paid within 14 days.",
            "Can I cancel my ferry booking online, and get a refund?",
            "Yes, and you will have it within 7 days.",
            "7 days",
            "A refund is paid within 14 days.",
        ),
        (
            "Parking at the harbour\nThe fee for parking is £6.",
            "What about parking at the harbour?",
            "You pay £9.",
            "£9",
            "The fee for parking is £6.",
        ),
        (
            "The night ferry runs daily in summer. The ferry leaves from Hesby.",
            "Where do I catch the night ferry in summer?",
            "You board at Tarnwick.",
            "Tarnwick",
            "The ferry leaves from Hesby.",
        ),
        (
            "A cabin for the night crossing costs £40. Breakfast on the crossing costs £8.",
            "What do a cabin and breakfast cost on the night crossing?",
            "A cabin is £40, and the meal is £11.",
            "£11",
            "Breakfast on the crossing costs £8.",
        ),
    ],
)
def test_the_evidence_offers_something_in_place_of_the_wrong_words(
    passage, question, answer, wrong, evidence
):
    reading = read_answer(Example("1", question, (Passage(passage),)), answer)
    start = answer.index(wrong)
    span = Span(start, start + len(wrong), wrong, "contradicted")

    assert with_evidence(reading, reading.sentences[0], span).evidence.text == evidence
