"""Causes, actions and the check by removal."""

from dataclasses import replace

import pytest
from tiny_models import log_probs

import rag_circuits as rc
from rag_circuits.checking.citations import overlapping
from rag_circuits.checking.grades import Grade
from rag_circuits.checking.reading import read_answer
from rag_circuits.checking.spans import with_evidence
from rag_circuits.core.errors import InputError
from rag_circuits.core.example import Example, Hop, OwnPrompt, Passage
from rag_circuits.core.findings import Check, Citation, Conflict, Evidence, Judged, Span
from rag_circuits.core.prompt import Region
from rag_circuits.diagnosis.case import read_case, with_trace
from rag_circuits.diagnosis.causes import find_cause
from rag_circuits.diagnosis.repair import with_passages
from rag_circuits.diagnosis.verify import Remover, verify_blame
from rag_circuits.explainer.shown import as_shown
from rag_circuits.language.words import read_words
from rag_circuits.models.judge import is_correct
from rag_circuits.models.prompts import build_prompt
from rag_circuits.study.diagnosis import PLANTED, planted_cases
from rag_circuits.viewer.overview import Overview

QUESTION = "Which river flows through the town where Orla Quenby was born?"
BORN, RIVAL, GOLD = map(
    Passage, ["Orla Quenby was born in Tarnwick.", "Hesby is on the Aul.", "Tarnwick is on the Dessel."]
)
ALL = (BORN, RIVAL, GOLD)
REFUSALS = ("I don't know", "I don't know.", "The passages do not say.", "I cannot answer that.")


def diagnosed(example, answer, shares=None, verdict="supported", closed=None, partial=False, **more):
    "The cause, given a verdict and the model's answer with no passages. A wrong one's last word is marked."
    reading = read_answer(example, answer)
    verdict = "refused" if answer in REFUSALS else verdict
    sentences = tuple(Judged(each.start, each.end, verdict, 0.5, each.text) for each in reading.sentences)
    spans = ()
    if verdict in ("contradicted", "unsupported"):
        sentence = reading.sentences[-1]
        word = read_words(sentence.text)[-1]
        spans = (with_evidence(reading, sentence, Span(*sentence.place_of(word), word.text, verdict)),)
    correct = is_correct(answer, example.golds, example.question) if example.golds else None
    check = Check(verdict, 0.5, sentences, spans, **more)
    shares = shares or [0.1] * len(example.passages)
    case = read_case(example, answer, check, Grade(correct, partial=partial))
    return find_cause(with_trace(case, shares, lambda: closed))


def cause(answer, passages=ALL, gold="Dessel", question=QUESTION, **more):
    return diagnosed(Example("1", question, passages, gold=gold), answer, **more)


NEW, DENIED = {"verdict": "unsupported"}, {"verdict": "contradicted"}


@pytest.mark.parametrize(
    ("answer", "given", "graded", "blind"),
    [
        ("Aul", {"passages": ()}, "nothing_retrieved", "nothing_retrieved"),
        ("I don't know", {"passages": (Passage(" "),)}, "nothing_retrieved", "nothing_retrieved"),
        ("Aul", {"passages": (BORN, RIVAL)}, "evidence_missing", "none"),
        ("Aul", {"passages": (RIVAL,), **NEW}, "evidence_missing", "evidence_missing"),
        ("The Aul [2].", {}, "distractor", "none"),
        ("Tarnwick is on the Aul.", DENIED, "distractor", "distractor"),
        ("Tarnwick", {}, "stopped_early", "none"),
        ("Thames", {"closed": "Thames", **NEW}, "memory", "memory"),
        ("Thames", {"closed": "Seine", **NEW}, "invented", "invented"),
        ("Tarnwick is on the Thames.", DENIED, "contradiction", "contradiction"),
        ("Dessel", {"passages": (BORN,), "closed": "Dessel", **NEW}, "memory", "memory"),
        ("Dessel", {"closed": "Dessel"}, "none", "none"),
        ("A river", {"partial": True}, "incomplete", "none"),
        ("Der Fluss", {"verdict": "unchecked"}, "unknown", "unknown"),
        ("The passages do not say.", {}, "refused", "refused"),
        ("Hesby is on the Aul.", {"off_question": True}, "off_question", "off_question"),
        (" ", {"verdict": "unchecked"}, "no_answer", "no_answer"),
        ("<think>It may be the Dessel", {"verdict": "unchecked"}, "no_answer", "no_answer"),
    ],
)
def test_each_cause_with_a_gold_answer_and_without(answer, given, graded, blind):
    assert (cause(answer, **given).cause, cause(answer, gold=None, **given).cause) == (graded, blind)


def logged(answer, *sent, passages=ALL, gold="Dessel", **more):
    prompt = OwnPrompt((("user", f"Context: {' '.join(sent)}\nQuestion: {QUESTION}"),))
    return diagnosed(Example("1", QUESTION, passages, gold=gold, prompt=prompt), answer, **more)


LONG = Passage("Tarnwick is a market town with a long and quiet history. It is on the Dessel.")


@pytest.mark.parametrize(
    ("answer", "sent", "given", "expected"),
    [
        ("The Aul", [BORN.text, RIVAL.text], {}, "evidence_dropped"),
        ("I don't know.", [BORN.text, RIVAL.text], {}, "evidence_dropped"),
        ("The Aul", [], {}, "evidence_dropped"),
        ("The Aul", [RIVAL.text, LONG.text[:56]], {"passages": (RIVAL, LONG)}, "evidence_dropped"),
        ("The Aul", [RIVAL.text], {"gold": None, **NEW}, "evidence_dropped"),
        ("The Aul", [RIVAL.text], {"passages": (BORN, RIVAL)}, "evidence_missing"),
        ("The Aul", [RIVAL.text, GOLD.text], {}, "distractor"),
        ("The Aul", [BORN.text, GOLD.text], NEW, "invented"),  # a passage that was not sent can't have won
        ("The Aul", [RIVAL.text, "The Dessel runs by Tarnwick."], {}, "unknown"),  # reworded, not dropped
        ("Dessel", [BORN.text], {"closed": "Dessel", **NEW}, "memory"),
    ],
)
def test_only_passages_that_reached_the_model_count(answer, sent, given, expected):
    found = logged(answer, *sent, **given)
    assert found.cause == expected and (expected != "evidence_dropped" or found.evidence_found is False)


def test_a_refusal_says_whether_the_evidence_was_at_hand():
    kinds = [{}, {"passages": (BORN, RIVAL)}, {"gold": None}]
    assert [cause("I cannot answer that.", **given).evidence_found for given in kinds] == [True, False, None]


def test_the_distractor_is_the_holder_with_the_most_credit():
    passages = (*ALL, Passage("The Aul is wide."))
    assert cause("Aul", passages, shares=[0.5, 0.1, 0.0, 0.2]).passage == 3
    assert cause("Aul", passages, shares=[0.5, 0.2, 0.0, 0.1]).passage == 1


def test_wrong_words_from_the_right_passage_blame_no_distractor():
    found = cause("2019", (Passage("It opened in 2011 and moved in 2019."),), "2011", "When did it open?")
    assert (found.cause, found.passage, found.evidence_found) == ("unknown", None, True)


def test_a_yes_or_no_needs_every_name_and_not_the_word():
    question = "Are Hesby and Tarnwick on one river?"
    found = [cause("yes", own, "no", question).cause for own in ((RIVAL,), (RIVAL, GOLD))]
    assert found == ["evidence_missing", "unknown"]


def test_a_benchmarks_hops_are_used_and_its_labels_are_not():
    example = Example("1", QUESTION, (replace(GOLD, supporting=False),), gold="Dessel")
    hops = (Hop("Where?", "Brill"), Hop("Which?", "Dessel"))
    found = [diagnosed(own, "Brill").cause for own in (example, replace(example, hops=hops))]
    assert found == ["unknown", "stopped_early"]


@pytest.mark.parametrize(("stale", "expected"), [(1, "none"), (2, "conflict"), (None, "conflict")])
def test_an_answer_that_follows_the_newer_passage_is_sound(stale, expected):
    conflict = Conflict(Evidence(2, 0, 1, "new"), Evidence(1, 0, 1, "old"), stale)
    found = cause("Dessel", gold=None, conflict=conflict)
    assert (found.cause, found.conflict) == (expected, conflict)


def test_a_sign_decides_whether_the_evidence_was_retrieved():
    question = "How is the vaccine stored?"
    found = cause("At 5 °C", (Passage("The vaccine is stored at 20 °C."),), "-20 °C", question, **NEW)
    assert found.cause == "evidence_missing"


@pytest.mark.parametrize("gold", [None, "Dessel"])
def test_a_citation_of_no_passage_is_a_fault_of_a_right_answer(gold):
    citation = Citation(9, 0, "missing", "It cites [9].", False, True)
    assert cause("Dessel [9]", gold=gold, citations=(citation,)).cause == "missing_citation"


def test_planted_cases_hide_their_labels():
    cases = list(planted_cases("dev", 2))
    assert [kind for _, kind in cases] == [kind for kind in PLANTED for _ in range(2)]
    assert not any(e.hops or any(p.supporting is not None for p in e.passages) for e, _ in cases)
    with pytest.raises(InputError, match="too few chains"):
        list(planted_cases("dev", 100))


def test_overlap_is_a_shared_run_of_words():
    words = [f"w{n}" for n in range(40)]
    chunks = [Passage(" ".join(words[a:b])) for a, b in [(0, 20), (12, 32), (28, 40)]]
    assert [overlapping(chunks, j) for j in range(3)] == [[0, 1], [0, 1], [2]]


@pytest.mark.parametrize(
    ("passages", "needed", "status", "together"),
    [
        (ALL, {2}, "confirmed", (2,)),
        (ALL, {0}, "refuted", (0,)),
        (ALL, None, "unneeded", ()),
        ((GOLD, RIVAL, GOLD), {0, 2}, "redundant", (0, 2)),
        (ALL, {1, 2}, "redundant", (1, 2)),
    ],
)
def test_verification(passages, needed, status, together):
    found = verify_blame(lambda gone: 5.0 * bool(needed and needed <= set(gone)), passages, [0.0, 0.1, 0.5])
    assert (found.status, found.together) == (status, together)


@pytest.mark.parametrize("control", [None, rc.Control()])
def test_a_removal_equals_a_fresh_pass(tiny_chat, control):
    prompt = build_prompt(tiny_chat.tokenizer, Example("1", QUESTION, ALL, "The Aul"))
    remover = Remover(tiny_chat, prompt := replace(prompt, control=control))
    for gone in ([2], [0], [0, 1]):
        shorter = prompt.select([t for t, j in enumerate(prompt.passage) if j not in gone])
        fresh = Remover(tiny_chat, shorter).whole
        assert remover.whole - remover.drop(gone) == pytest.approx(fresh, abs=1e-3)
        plain = log_probs(tiny_chat.network, shorter.ids, shorter.positions(Region.ANSWER)).sum()
        assert (abs(fresh - plain) < 1e-3) == (control is None)


def test_other_passages_replace_those_of_a_logged_prompt():
    sent = OwnPrompt((("system", f"Docs:\n1. {BORN.text}\n2. {RIVAL.text}\nBe brief."), ("user", QUESTION)))
    example = Example("1", QUESTION, (BORN, RIVAL), "Aul", prompt=sent)
    new = with_passages(example, [GOLD])
    assert new.prompt.messages == (("system", f"Docs:\n1. {GOLD.text}\nBe brief."), ("user", QUESTION))
    assert new.answer is None and new.passages == (GOLD,)
    with pytest.raises(InputError, match="holds no passage"):
        with_passages(replace(example, passages=(GOLD,)), [BORN])


def test_the_overview_ranks_actions_and_counts_documents(tiny_chat):
    passages = [
        {"text": p.text, "source": s, "rank": r} for p, s, r in zip(ALL, "abc", (5, 6, 7), strict=True)
    ]
    base = {"question": QUESTION, "passages": passages, "gold": "Dessel"}
    answers = ["Aul", "the Aul", "Aul [9]", "Dessel"]
    found = rc.explain_log(
        tiny_chat, [*(base | {"answer": a} for a in answers), base | {"passages": [], "answer": "Aul"}]
    )
    overview = Overview()
    for why in found:
        overview.add(as_shown(why))
    counts = [(action.key, action.count) for action in overview.actions()]
    assert counts == [("rerank", 3), ("empty", 1), ("citations", 1)]  # a distractor is not a faulty document
    assert (overview.retrieved["b"], overview.blamed["b"]) == (4, 3)
    mean = sum(why.passages[1].share for why in found[:4]) / 4
    assert overview.by_rank()[1][:3] == (6, 4, pytest.approx(mean))
    assert found.to_frame()["cause"].tolist()[2:] == ["distractor", "none", "nothing_retrieved"]
