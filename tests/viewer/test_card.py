"""The HTML view, on invented credits: no model is loaded."""

import json
import re
import subprocess
import sys
from dataclasses import asdict, replace
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rag_circuits.core.credit import Credit, answer_sentences
from rag_circuits.core.diagram import Place
from rag_circuits.core.errors import Failure
from rag_circuits.core.example import Example, Passage
from rag_circuits.core.findings import Check, Diagnosis, Evidence, Finding, Judged, Risk, Span
from rag_circuits.core.graph import Graph, NodeKind, make_edges, make_nodes
from rag_circuits.core.prompt import Prompt, Region
from rag_circuits.explainer.assembly import explanation_of
from rag_circuits.explainer.shown import as_shown
from rag_circuits.models.prompts import build_prompt
from rag_circuits.report.style import CORRECT, WRONG
from rag_circuits.tracing.method import Method
from rag_circuits.tracing.structure import SIX, graph_metrics
from rag_circuits.viewer.card import card_html
from rag_circuits.viewer.marks import Mark, marked
from rag_circuits.viewer.page import write_report
from rag_circuits.viewer.shading import shaded
from rag_circuits.viewer.sketch import sketch
from rag_circuits.viewer.templates import style
from rag_circuits.viewer.words import CreditedWord, passage_words, words_at

STYLE = style("card", "circuit", "widget")
INFO = {"model": "me/toy", "revision": "abc", "dtype": "float32", "device": "cpu", "prompt": "short"}
AWKWARD = [
    '<script>alert(1)</script> <b>bold</b> &amp; "quoted" \'',
    "</p></div></section></style><img src=x onerror=alert(1)>",
    "first line\n\n  indented\tline ",
    "北辰在2011年开业。🎉 👩‍👩‍👧 cafe\u0301",
    "تعمل العبّارة كل يوم (Hesby) שלום",
    "{{ 7 * 7 }} {% raw %} {0} $4 and $9 <|im_end|>",
]


class Page(HTMLParser):
    "Every element, with its attributes and its text."

    def __init__(self, html):
        super().__init__()
        self.elements, self.open = [], []
        self.feed(str(html))
        assert not self.open

    def handle_starttag(self, tag, attrs):
        self.elements.append({"tag": tag, "class": "", "text": "", **dict(attrs)})
        if tag not in ("meta", "input"):
            self.open.append(self.elements[-1])

    def handle_endtag(self, tag):
        assert self.open.pop()["tag"] == tag

    def handle_data(self, data):
        for element in self.open:
            element["text"] += data

    def all(self, name):
        return [e for e in self.elements if name == e["tag"] or name in e["class"].split()]

    def texts(self, name):
        return [e["text"] for e in self.all(name)]


def credited(tokenizer, example, weights=None):
    "Seeded random credits, or `weights` by a token's text."
    prompt = build_prompt(tokenizer, replace(example, answer=example.answer or "Aul"))
    values = np.random.default_rng(0).normal(size=len(prompt))
    if weights is not None:
        values = np.array([weights.get(piece, 0.0) for piece in prompt.pieces])
    return Credit(prompt, values.sum(), values, np.zeros(len(prompt)), np.zeros(len(prompt)))


@pytest.fixture
def make_card(chat_tokenizer):
    def make(*passages, weights=None, method=None, correct=None, cut_off=False, spans=(), **fields):
        example = Example(**{"id": "q", "question": "Which?", "passages": passages} | fields)
        credit = credited(chat_tokenizer, example, weights)
        last = len(credit.prompt) - 1
        nodes = make_nodes(NodeKind.STATE, [last - 12, last - 8, last], [0, 1, 2])
        graph = Graph(nodes, make_edges([0, 1], 2, [2, -1]), credit.prompt, INFO | asdict(method or Method()))
        answer = example.answer or "Aul"
        risk = Risk(0.5, (0.5,) * len(answer_sentences(credit.prompt)), "wrong", 0.5)
        judged = Judged(0, len(answer), verdict := spans[0].kind if spans else "supported", 0.5)
        found = {"credit": credit, "graph": graph, "correct": correct}
        found["diagnosis"] = Diagnosis(
            Finding("none", "No problem found."), risk, Check(verdict, 0.5, (judged,), spans)
        )
        found |= {"info": graph.info, "judged": (judged,) * len(risk.sentences)}
        why = explanation_of(example=example, answer=answer, response=answer, cut_off=cut_off, **found)
        return as_shown(why)

    return make


TEXT = st.text(st.sampled_from("ab1 .:\n\t北辰🎉é\u0301ع<"), max_size=12) | st.sampled_from(AWKWARD)


@settings(deadline=None, derandomize=True)
@given(st.lists(st.builds(Passage, TEXT, TEXT), min_size=1, max_size=3))
def test_words_spell_the_passage_and_add_up_to_its_share(chat_tokenizer, passages):
    credit = credited(chat_tokenizer, Example("q", "Which?", tuple(passages)))
    for number, passage in enumerate(passages):
        title, text = passage_words(credit, number, passage)
        assert "".join(word.text for word in title) == passage.title
        assert "".join(word.text for word in text) == passage.text
        assert sum(word.share for word in title + text) == pytest.approx(credit.shares.passages[number])


def test_a_word_is_whole_and_an_unspaced_script_is_cut_by_token(chat_tokenizer):
    passage = Passage("Tarnwick in 2011, 北辰 cafe\u0301")
    credit = credited(chat_tokenizer, Example("q", "Which?", (passage,)))
    words = [word.text.strip() for word in passage_words(credit, 0, passage)[1]]
    assert words == ["Tarnwick", "in", "2011", ",", "北", "辰", "cafe\u0301"]
    assert words_at(credit.prompt)[credit.prompt.positions(Region.PASSAGE)[1]] == "Tarnwick"


def test_shading_follows_the_sign_and_size_of_the_credit(make_card):
    weights = {" green": 6.0, " red": -2.0, " blue": 1.0, " Which": 1.0}
    page = Page(card_html(make_card(Passage("a red door"), Passage("a green or blue door"), weights=weights)))
    assert [(e["text"], e["class"], e["title"]) for e in page.all("mark") if "title" in e] == [
        ("red", "rcx-against rcx-2", "−20.0%"),
        ("green", "rcx-for rcx-5", "+60.0%"),
        ("blue", "rcx-for rcx-1", "+10.0%"),
    ]
    first, second = page.all("rcx-passage")
    assert "−20.0%" in first["text"] and "rcx-against" in first["class"] and first["style"].endswith("0.286")
    assert "+70.0%" in second["text"] and "rcx-for" in second["class"] and second["style"].endswith("1.000")
    assert page.texts("rcx-region")[0].strip() == "Question+10.0%"


@pytest.mark.parametrize("text", AWKWARD)
def test_text_stays_text_wherever_it_appears(make_card, tmp_path, text):
    def tags(words):
        fields = dict.fromkeys(["id", "question", "answer", "gold"], words)
        items = [make_card(Passage(words, words, words), **fields), Failure(words, words, words)]
        write_report(tmp_path / "report.html", items, title=words)
        page = Page((tmp_path / "report.html").read_bytes().decode())
        assert page.texts("rcx-text").count(words) == 7
        return {element["tag"] for element in page.elements}

    assert tags(text) <= tags("A plain river.")


def test_control_characters_are_visible(make_card):
    assert "a␀b␛" in Page(card_html(make_card(Passage("a\0b\x1b")))).texts("rcx-text")


@pytest.mark.parametrize(
    ("found", "verdicts"),
    [
        ({}, []),
        ({"correct": True}, ["correct"]),
        ({"correct": False}, ["wrong"]),
        ({"cut_off": True}, ["cut off"]),
    ],
)
def test_a_verdict_is_shown_when_known(make_card, found, verdicts):
    assert Page(card_html(make_card(**found))).texts("rcx-verdict") == ["supported", *verdicts]


@pytest.mark.parametrize("text", AWKWARD)
def test_wrong_words_stand_beside_their_evidence_as_text(make_card, text):
    span = Span(6, 6 + len(text), text, "contradicted", Evidence(0, 0, len(text) + 4, f"Not {text}"), "Not")
    page = Page(card_html(make_card(Passage(f"Not {text}"), answer=f"It is {text}", spans=(span,))))
    [shown] = page.texts("rcx-span")
    assert text in page.texts("rcx-marked") and f"Not {text}" in shown and not page.all("img")


def test_a_card_says_what_it_is_and_is_not(make_card):
    logged, generated = card_html(make_card(Passage("x"), answer="Aul")), card_html(make_card())
    assert "toy stands in" in logged and "stands in" not in generated
    assert "No passages" in generated and "No passages" not in logged
    assert all(words in logged for words in ["me/toy", "float32", "flow graph on neurons", "from memory"])
    assert [text.split()[0] for text in Page(logged).texts("rcx-metric")] == [metric.label for metric in SIX]
    assert "cuts the passages out" in card_html(make_card(Passage("x"), method=Method.named("released")))


def test_an_empty_graph_has_undefined_metrics(make_card):
    card = make_card()
    empty = card.trace.graph.with_edges(card.trace.graph.edges[:0])
    page = Page(
        card_html(replace(card, trace=replace(card.trace, graph=empty, metrics=graph_metrics(empty))))
    )
    assert '"graph":null' in page.texts("script")[0] and all(
        "undefined" in text for text in page.texts("rcx-metric")
    )


def test_the_sketch_puts_causes_at_their_position_and_layer():
    regions = (Region.TEMPLATE, Region.PASSAGE, Region.QUESTION, Region.ANSWER)
    prompt = Prompt((0, 1, 2, 3), ("<s>", " Aul", " river", " It"), regions, (-1, 0, -1, -1), 1)
    nodes = make_nodes(NodeKind.STATE, [1, 2, 3], [5, 1, 6])
    drawn = sketch(Graph(nodes, make_edges([0, 1], 2, [4, -1]), prompt))
    assert drawn["nodes"] == [(1, 5, "Aul"), (2, 1, "river"), (3, 6, "It")]
    assert drawn["edges"] == [(0, 2, 1), (1, 2, -0.25)]
    assert sketch(Graph(nodes, make_edges(2, [0, 1], [4, -1]), prompt, {"reverse": True})) == drawn


def test_the_report_lists_every_record_and_fetches_nothing(make_card, tmp_path):
    cards = [
        make_card(Passage("red"), Passage("green"), weights={" green": 1.0}, correct=c) for c in (True, False)
    ]
    write_report(tmp_path / "r.html", iter([cards[0], Failure("not JSON", "2"), cards[1]]), title="log")
    page = Page(html := (tmp_path / "r.html").read_text(encoding="utf-8"))
    [header] = page.texts("header")
    assert "2 of 3 explained" in header and "2 supported · 1 correct · 1 wrong · 1 failed" in header
    rows = json.loads(page.texts("script")[0])
    assert [(row["verdict"], row.get("top")) for row in rows] == [
        (["supported", "correct"], 2),
        (["failed"], None),
        (["supported", "wrong"], 2),
    ]
    assert "not JSON" in page.texts("rcx-failed")[0] and not re.search(r"<link|src=|url\(|@import", html)
    assert html.count("<style>") == html.count("from memory") == 1


def test_the_style_sheet_reaches_nothing_outside_the_card():
    selectors = re.findall(r"([^{}]+)\{", re.sub(r"@container.*|\(.*?\)|</?style>", "", str(STYLE)))
    assert all(re.match(r"\s*\.rcx[ .:]", part) for selector in selectors for part in selector.split(","))
    assert f"--correct: {CORRECT}; --wrong: {WRONG}" in STYLE


def test_the_view_loads_no_torch():
    code = "import sys, rag_circuits.viewer.page; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_marks_follow_their_words_where_the_model_read_another_form():
    words = [CreditedWord("Cancel", 0.0), CreditedWord(" 30", 0.5), CreditedWord(" days", 0.1)]
    marks = [Mark(Place("text", 9, 16, 0), "source", 1), Mark(Place("text", 17, 22, 0), "cue", 2)]
    page = Page(shaded("Cancel:  30 days ahead", [words], 0.5, marks))
    assert "".join(element["text"] for element in page.elements if "data-mark" in element) == "30 days"


def test_overlapping_marks_keep_the_text_whole():
    marks = [Mark(Place("text", 0, 5), "source", 1), Mark(Place("text", 3, 9), "cue", 2)]
    page = Page(marked("a <b> & c", marks))
    pieces = [(element["text"], element["data-nodes"]) for element in page.elements]
    assert pieces == [("a <", "1"), ("b>", "1 2"), (" & c", "2")]
