"""Answers in other languages reach the right adapter, and are read by rules that suit them. No model runs."""

from dataclasses import replace

import numpy as np
import pytest

from rag_circuits.checking.adapters import (
    MULTILINGUAL_BASE,
    Adapter,
    multilingual_adapter,
    shipped_adapter,
)
from rag_circuits.checking.checker import Checker, windows_of
from rag_circuits.checking.digits import new_numbers
from rag_circuits.checking.labels import Label
from rag_circuits.checking.lessons import lessons_of
from rag_circuits.checking.reading import read_answer
from rag_circuits.checking.scores import Scorer, Scores
from rag_circuits.core.example import Example, Passage
from rag_circuits.core.findings import NOT_RECOMPUTED, OTHER_LANGUAGE
from rag_circuits.datasets.knowledge_bases import Question, answered
from rag_circuits.study.results import has_results, load_results
from rag_circuits.study.verdicts import with_aurocs

AUROCS = {"de": 0.8, "es": 0.75, "fr": 0.7499, "zh": 0.9}
MULTILINGUAL = Adapter(MULTILINGUAL_BASE, {}, languages=tuple(AUROCS), aurocs=AUROCS)
LABELS = {"60": Label.CONTRADICTED, "1.234,50": Label.CALCULATED, "1.243,50": Label.CALCULATED}
GERMAN = "Die Fähre nimmt 90 Autos und 400 Fahrgäste mit."
ENGLISH = "The ferry takes 90 cars and 400 passengers."
ASKED = "Wie viele Autos nimmt die Fähre mit?"


@pytest.fixture
def read(monkeypatch):
    "Stand in for the encoder, which then labels by `LABELS`. Gives each window's adapter and text."
    windows_read = []

    def scores_of(window):
        logits = np.zeros((len(window.text), len(Label) + 1), np.float32)
        logits[:, Label.SUPPORTED] = 10
        logits[:, -1] = -10
        for words, label in LABELS.items():
            if words in window.text:
                start = window.text.index(words)
                logits[start : start + len(words), label] = 20
        places = np.array(window.places)
        kept = places >= 0
        return Scores(np.stack([places, places + 1], axis=1)[kept], logits[kept], logits[kept])

    def score(scorer, windows):
        windows_read.extend((scorer.adapter, window.text) for window in windows)
        return [scores_of(window) for window in windows]

    monkeypatch.setattr(Scorer, "__call__", score)
    monkeypatch.setattr("rag_circuits.checking.checker.multilingual_adapter", lambda: MULTILINGUAL)
    return windows_read


def reading(question, answer, *passages):
    return read_answer(Example("1", question, tuple(map(Passage, passages))), answer)


def checked(question, answer, *passages):
    [check] = Checker()([reading(question, answer, *passages)])
    return check


@pytest.mark.parametrize(
    ("question", "answer", "passage", "language"),
    [
        ("Darf mein Hund mit an Bord?", "Ja.", ENGLISH, "de"),
        ("Lieferzeit?", "14 Tage", GERMAN, "de"),
        ("¿Plazo?", "14 días", "El pedido llega en un plazo de dos semanas.", "es"),
        ("¿Cuándo se fundó?", "Fue fundada en 1931 por Ida Marsh.", ENGLISH, "es"),
        ("Est-ce que c'est gratuit ?", "Oui.", ENGLISH, "fr"),
        ("如何扩容？", "使用 Kubernetes HorizontalPodAutoscaler 即可。", ENGLISH, "zh"),
        ("フェリーは何台積めますか？", "90台です。", ENGLISH, "ja"),
        ("Delivery time?", "14 days", GERMAN, "en"),
        ("Who wrote 红楼梦?", "Cao Xueqin", "红楼梦的作者是曹雪芹。", "en"),
    ],
)
def test_the_language_of_a_short_answer(question, answer, passage, language):
    assert reading(question, answer, passage).languages == (language,)


def test_a_batch_of_languages_with_a_teams_english_adapter(read):
    fitted = replace(shipped_adapter(), training={"fitted on": 24})
    readings = [
        reading(ASKED, "Die Fähre nimmt 60 Autos mit.", GERMAN),
        reading("How many cars does it take?", ENGLISH, ENGLISH),
        reading("Quante auto porta?", "Il traghetto porta novanta auto e molti passeggeri.", ENGLISH),
        reading("Combien de voitures ?", "Le ferry peut prendre soixante voitures à bord.", ENGLISH),
        reading("¿Cuántos coches caben?", "En el barco caben 90 coches.", ENGLISH),
    ]
    german, english, italian, french, spanish = Checker(fitted)(readings)
    assert [adapter for adapter, _ in read] == [MULTILINGUAL, MULTILINGUAL, fitted]
    assert (english.verdict, spanish.verdict, spanish.outside) == ("supported", "supported", "")
    [span] = german.spans
    assert (span.text, span.kind, span.expected, span.evidence.text) == ("60", "contradicted", None, GERMAN)
    assert (italian.verdict, italian.sentences[0].note) == ("unchecked", OTHER_LANGUAGE)
    assert (french.verdict, french.outside) == ("unchecked", "not English")
    assert "French" in french.sentences[0].note and "0.74" in french.sentences[0].note


def test_an_english_answer_never_opens_the_multilingual_adapter(read, monkeypatch):
    monkeypatch.setattr("rag_circuits.checking.checker.multilingual_adapter", None)
    assert checked("How many cars does it take?", ENGLISH, GERMAN).verdict == "supported"


@pytest.mark.parametrize("question", [ASKED, "What is the size of the ferry, and what does it take?"])
def test_each_sentence_goes_to_the_adapter_of_its_language(read, question):
    german = "Die Fähre nimmt außerdem noch 60 Autos mit."
    english = "There is room for 400 passengers on it."
    check = checked(question, f"{german} {english} Il traghetto porta anche molte biciclette.", GERMAN)
    assert [sentence.verdict for sentence in check.sentences] == ["contradicted", "supported", "unchecked"]
    assert (MULTILINGUAL, german) in read
    assert any(adapter is shipped_adapter() and english in text for adapter, text in read)


def test_chinese_is_marked_by_the_character_and_its_links_end(read):
    passages = ["屿安号可载90辆车，详见example.org/ferry页面。", "螺洲号可载60辆车。"]
    answer = "屿安号可载60辆车[1]。请访问https://example.org/ferry了解详情[1]。"
    check = checked("屿安号能载多少辆车？", answer, *passages)
    assert [(span.text, span.evidence.passage, span.taken_from) for span in check.spans] == [("60", 0, 1)]
    assert [citation.supports for citation in check.citations] == [False, None]


@pytest.mark.parametrize(
    ("total", "verdict", "note"), [("1.234,50", "supported", ""), ("1.243,50", "unchecked", NOT_RECOMPUTED)]
)
def test_a_sum_with_a_decimal_comma_is_recomputed_or_left_unchecked(read, total, verdict, note):
    answer = f"Das macht 3 × 411,50 € = {total} €."
    check = checked("Was kosten 3 Lizenzen im Jahr?", answer, "Eine Lizenz kostet 411,50 € im Jahr.")
    assert (check.verdict, check.sentences[0].note, check.spans) == (verdict, note, ())


@pytest.mark.parametrize(
    ("written", "is_new"), [("1.234,5", False), ("1 234,50", False), ("1234,5", False), ("1,2345", True)]
)
def test_a_number_of_an_english_passage_in_another_spelling(written, is_new):
    answer = f"Es wiegt genau {written} kg."
    assert bool(new_numbers(reading("Wie schwer ist das Boot?", answer, "It weighs 1,234.5 kg."))) is is_new


@pytest.mark.parametrize(
    ("question", "answer", "fact", "filler"),
    [
        (
            "Wie hoch ist die Gebühr?",
            "Seit dem 3. Mai fallen 9 € an.",
            "Ab dem 3. Mai betragen die Parkgebühren 9 €.",
            "In der Kantine von Haus {} gibt es mittags Suppe.",
        ),
        ("包裹能放多久？", "免费保管三天。", "驿站的包裹免费保管72小时。", "第{}号楼的食堂中午供应热汤。"),
    ],
)
def test_evidence_is_found_inside_compounds_and_without_spaces(question, answer, fact, filler):
    fillers = [filler.format(number) for number in range(100, 200)]
    [window] = windows_of(reading(question, answer, *fillers, fact))
    assert fact in [each.text for each in window.facts]
    assert [sentence.text for sentence in window.sentences] == [answer]


def test_the_labels_of_a_german_lesson():
    example = Example("j01-1", "Was kosten 3 Pässe?", (Passage("Ein Pass kostet 1.200,50 €."),))
    right = answered(Question(example, "Je ⟦1200,50 €|900 €⟧, also ⟦3.601,50 €|2.700 €⟧.", ()))
    [lesson] = lessons_of(right, room=100)
    labels = [list(np.flatnonzero(lesson.allowed[right.answer.index(word)])) for word in ("1200", "3.601")]
    assert labels == [[Label.SUPPORTED], [Label.CALCULATED]]


def test_the_shipped_adapters_languages_follow_from_the_committed_rows():
    adapter = multilingual_adapter()
    measured = {}
    if has_results("", "languages_test"):
        rows = load_results("", "languages_test")
        assert rows.attrs["languages_test"]["checker"] == adapter.digest
        measured = with_aurocs(adapter, rows).aurocs
    assert adapter.aurocs == pytest.approx(measured)


def test_only_a_language_that_passed_its_test_gets_verdicts(tmp_path):
    MULTILINGUAL.save(tmp_path / "adapter")
    loaded = Adapter.load(tmp_path / "adapter")
    assert [code for code in ("en", *AUROCS) if loaded.is_trusted_in(code)] == ["de", "es", "zh"]
    [untested] = Checker(replace(loaded, aurocs={}))([reading(ASKED, GERMAN, GERMAN)])
    assert untested.verdict == "unchecked" and "not been tested" in untested.sentences[0].note
