"""Words and sentences, and the checks on evidence that are built on them."""

import pytest

from rag_circuits.core.example import Example, Passage
from rag_circuits.core.text import content_words, normalise, sentences, words_in
from rag_circuits.diagnosis.evidence import holders, is_a_step
from rag_circuits.language import matching
from rag_circuits.models.judge import answer_words


def test_each_normaliser_adds_its_own_step_to_the_one_splitter():
    text = "The third STRASSE/Straße, ２ cafés: 8,211.5"
    assert words_in(text) == ["the", "third", "strasse", "strasse", "２", "cafés", "8", "211", "5"]
    assert normalise(text) == "the third strasse strasse 2 cafés 8 211 5"
    assert content_words(text) == {"third", "strasse", "cafés", "211"}
    assert answer_words(text) == ["3", "strasse", "strasse", "2", "cafes", "8211.5"]


def test_punctuation_alone_is_no_sentence():
    assert sentences("! ! One. ? Two. ! !") == ["! ! One. ", "? Two. ! !"]


def chain(length):
    "Each passage is about one place, and leads to the next. The last has the gold answer."
    passages = [Passage(f"It lies beside Place{n + 1}x.", f"Place{n}x") for n in range(length)]
    return Example("1", "Where does the road from Place0x end?", tuple(passages), gold=f"Place{length}x")


@pytest.fixture
def split(monkeypatch):
    "The texts that `evidence` splits into words."
    texts = []
    real = matching.key_words
    monkeypatch.setattr(matching, "key_words", lambda text, *a: texts.append(text) or real(text, *a))
    return texts


def test_a_long_chain_is_followed_with_each_passage_read_once(split):
    example = chain(500)
    assert is_a_step(example, "Place1x")
    assert max(sum(passage.text in text for text in split) for passage in example.passages[::50]) == 1
    assert not is_a_step(example, "Elsewhere")
    assert holders(example, ["Place7x", "Place500x"]) == [6, 7, 499]
