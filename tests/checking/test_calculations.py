"""A value that no passage gives is recomputed, contradicted by its own working, or left alone."""

import pytest

from rag_circuits.checking.calculations import new_values
from rag_circuits.checking.reading import read_answer
from rag_circuits.core.example import Example, Passage

PRICES = Passage("The plan costs £17 a month. Students get 25% off the plan. Calls on the plan are 12p.")


@pytest.mark.parametrize(
    ("question", "answer", "outcomes"),
    [
        ("What do 4 months cost?", "The plan comes to £68.", [(True, None)]),
        ("What do 4 months cost?", "The plan comes to £71.", [(False, None)]),
        ("What do 4 months cost?", "It is 4 months × £17 = **£78**.", [(False, "£68")]),
        ("What do 4 months cost?", "It is 4 × £17 = £34.", [(False, "£68")]),
        ("What do 4 months cost?", "4 × £17 = £68, halved to £34.", [(True, None), (True, None)]),
        ("And 4 months and a £5 fee?", "It is £5 + 4 × £17 = £99.", [(False, "£73")]),
        ("And 4 months and a £5 fee?", "It is 4 × (£17 + £5) = £88.", [(True, None)]),
        ("What does a student pay?", "The plan is then £12.75.", [(True, None)]),
        ("What does a student pay?", "The plan is then £13.75.", [(False, None)]),
        ("What do 60 extra calls cost?", "They cost £7.20.", [(True, None)]),
        ("What does it cost?", "It is £17 a month.", []),
    ],
)
def test_new_values(question, answer, outcomes):
    values = new_values(read_answer(Example("1", question, (PRICES,)), answer))
    assert [(value.recomputed, value.expected) for value in values] == outcomes
    assert all(answer[value.start] == "£" for value in values)
