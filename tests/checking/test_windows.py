"""Every word of an answer is in a window, beside the evidence that decides it. No model runs."""

import pytest

from rag_circuits.checking.checker import windows_of
from rag_circuits.checking.reading import read_answer
from rag_circuits.checking.windows import ANSWER_ROOM, EVIDENCE_ROOM, sentences_in
from rag_circuits.core.example import Example, Passage, Turn
from rag_circuits.language.facts import size_of

FILLER = [
    Passage(f"Office {n}\nThe canteen of building {n} serves soup. It has {n} chairs.") for n in range(900)
]


def windows(answer, passages=(), question="What should I know?", **more):
    return windows_of(read_answer(Example("1", question, tuple(passages), **more), answer))


@pytest.mark.parametrize("joint", [", ", ". The ", "\n- ", " "])
def test_every_word_is_read_once_at_its_own_place(joint):
    answer = joint.join(f"**tent{n}** [1]" for n in range(300))
    read = windows(answer, FILLER[:2])
    assert len(read) > 1 and all(size_of(window.text) < 2 * ANSWER_ROOM for window in read)
    assert sum(window.text.count("tent") for window in read) == 300
    for window in read:
        assert all(
            at < 0 or letter == " " or answer[at] == letter
            for letter, at in zip(window.text, window.places, strict=True)
        )


@pytest.mark.parametrize(
    ("answer", "shown"),
    [
        ("It takes 90 cars [1], or 4 buses (source 2).", "It takes 90 cars, or 4 buses."),
        ("It runs on [1] .NET [1, 2]!", "It runs on .NET!"),
        ("**Prix** : 9 € !", "Prix : 9 € !"),
    ],
)
def test_a_removed_citation_leaves_no_space_before_a_stop(answer, shown):
    [sentence] = sentences_in(answer)
    assert sentence.shown == shown


def test_a_huge_context_gives_the_rule_its_sibling_its_titles_and_its_exception():
    germany = Passage("Unused leave of 10 days may be carried over.", "Leave: Germany")
    uk = Passage("Unused leave of 5 days may be carried over. Interns are the exception.", "Leave: UK")
    passages = [*FILLER[:500], germany, *FILLER[500:], uk]
    [window] = windows(
        "You can carry over 10 days.", passages, "I work in the UK. How much leave can I keep?"
    )
    assert size_of(window.evidence) <= 1.2 * EVIDENCE_ROOM
    assert "# Leave: Germany. Unused leave of 10 days" in window.evidence
    assert "# Leave: UK. Unused leave of 5 days may be carried over. Interns are" in window.evidence


@pytest.mark.parametrize("is_one_passage", [True, False])
def test_only_a_summary_of_one_long_passage_gets_more_evidence(is_one_passage):
    names = [f"tent{number}" for number in range(24)]
    sentences = [
        f"The {name} stood by the old mill on the far side of the river all summer." for name in names
    ]
    passages = [Passage(" ".join(sentences))] if is_one_passage else map(Passage, sentences)
    [window] = windows(f"There were {', '.join(names)}.", passages)
    assert all(f"{name} " in window.evidence for name in names) is is_one_passage


@pytest.mark.parametrize(
    ("footer", "source", "is_read"),
    [
        ("Source 2: fares_2026.pdf, p. 3", None, False),
        ("**Source:** docs/fares.md", None, False),
        ("Source: fares.pdf", "timetable.pdf", True),
        ("Source: fares.pdf, which gives you a voucher", None, True),
        ("Source: ferries.example.com", None, True),
        ("Source: example.org", None, True),
        ("Source: the Ferries Act, section 12", None, True),
    ],
)
def test_a_footer_that_names_a_file_is_read_unless_the_log_names_none(footer, source, is_read):
    [window] = windows(f"It takes 90 cars.\n\n{footer}", [Passage("It takes 90 cars.", source=source)])
    assert ("Source" in window.text) is is_read


def test_the_middle_of_a_long_question_and_early_turns_are_evidence():
    padding = "I have a long story to tell about it. " * 30
    history = (
        Turn("user", "My plan is Bough."),
        Turn("assistant", "Noted."),
        Turn("user", "Hi"),
        Turn("assistant", "Hi"),
    )
    question = f"{padding}My order number is 5512. {padding}"
    [window] = windows("Order 5512 is on Bough.", FILLER[:1], question, history=history)
    assert "5512" in window.evidence and "Bough" in window.evidence and size_of(window.question) < 100


def test_a_passage_in_another_language_is_found_by_its_meaning():
    german = Passage(
        "Die Kantine ist mittags geöffnet. Ab Tag vier der Krankheit ist eine ärztliche Bescheinigung nötig."
    )
    [window] = windows(
        "You need a doctor's note from day four.", [*FILLER[:60], german], "When is a sick note due?"
    )
    assert "Bescheinigung" in window.evidence
