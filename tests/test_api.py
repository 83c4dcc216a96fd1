"""`rc.explain`, and the stored map behind the command line, on a tiny random model."""

import gc
from dataclasses import replace

import numpy as np
import pytest

import rag_circuits as rc
from rag_circuits.core.errors import Failure, InputError, ModelError
from rag_circuits.core.example import Turn
from rag_circuits.core.graph import Graph
from rag_circuits.core.prompt import Region
from rag_circuits.detection.features import read_features
from rag_circuits.detection.risk import setting_of
from rag_circuits.diagnosis.causes import Readings
from rag_circuits.explainer import batch, cache, explanation
from rag_circuits.models.forward import Tape
from rag_circuits.models.generation import Response
from rag_circuits.models.prompts import Style
from rag_circuits.tracing.trace import trace

QUESTION = "Which river flows through Tarnwick?"
PASSAGES = [
    "Hesby is a port on the river Aul.",
    {"title": "Tarnwick", "text": "It is on the Dessel.", "source": "towns.md", "rank": 7, "score": 0.5},
    rc.Passage(""),
]
EXAMPLE = rc.Example("a", QUESTION, (rc.Passage("It is on the Dessel.", "Tarnwick"),), answer="Dessel")
BRIEF = Style(answer_tokens=3, reasoning_tokens=3)


def test_passages_come_back_in_order_with_the_traces_shares(tiny_chat):
    why = rc.explain(tiny_chat, QUESTION, PASSAGES, answer="Aul")
    first, second, empty = why.passages
    assert (first.text, second.title, second.source, second.rank) == (PASSAGES[0], "Tarnwick", "towns.md", 7)
    assert second.metadata == {"score": 0.5} and empty.share == empty.credit == 0
    credit = trace(tiny_chat, why.credit.prompt).credit
    for j, passage in enumerate(why.passages):
        assert passage.credit == pytest.approx(
            credit.tokens[credit.prompt.positions(Region.PASSAGE, j)].sum()
        )
        assert np.sign(passage.share) == np.sign(passage.credit)
    assert sum(map(abs, [first.share, second.share, *why.regions.values()])) == pytest.approx(1)
    assert why.metrics["avg_deg"] == 2 * len(why.graph.edges) / len(why.graph.nodes)
    assert rc.explain(tiny_chat, QUESTION, why.passages, answer="Aul").passages == why.passages


@pytest.mark.parametrize("answer", ["  The Aul.\n", "I think so.\nAnswer: Aul", "北辰 🎉 <|im_end|>", "007"])
def test_a_logged_answer_comes_back_exactly(tiny_chat, answer):
    why = rc.explain(tiny_chat, QUESTION, PASSAGES, answer=answer)
    assert why.answer == why.response == answer
    assert why.credit.prompt.text.endswith(answer)


@pytest.mark.parametrize(
    ("answer", "gold", "correct"),
    [
        ("Dessel", None, None),
        ("the Dessel", "Dessel", True),
        ("Aul", ("Dessel", "Aul"), True),
        ("Aul", "Dessel", False),
        ("It could be the Dessel.\nAnswer: Aul", "Dessel", False),
    ],
)
def test_the_final_answer_is_graded(tiny_chat, answer, gold, correct):
    why = rc.explain(tiny_chat, QUESTION, PASSAGES, answer=answer, gold=gold, prompt="reasoning")
    assert why.correct is correct


def test_a_cut_off_answer_is_not_graded(tiny_chat):
    why = rc.explain(tiny_chat, QUESTION, PASSAGES, answer="Aul", gold="Aul")
    prompt = why.credit.prompt
    setting = setting_of(tiny_chat.identity, why.example, prompt, "short")
    readings = Readings(read_features(tiny_chat, prompt), None, setting)
    cut = explanation.assemble(
        why.example, Response(prompt, cut_off=True), why.credit, why.graph, None, readings
    )
    assert why.correct and cut.correct is None and "cut off" in repr(cut)


def test_a_generated_response_ends_in_its_answer(tiny_chat_folder):
    why = rc.explain(tiny_chat_folder, QUESTION, PASSAGES, prompt="reasoning")
    assert why.answer and why.response.endswith(why.answer) and why.response != why.answer
    assert why.graph.info["prompt"] == "reasoning"


@pytest.mark.parametrize("passages", [[], None])
def test_no_passages_is_explained(tiny_chat, passages):
    why = rc.explain(tiny_chat, QUESTION, passages)
    assert why.passages == () and sum(map(abs, why.regions.values())) == pytest.approx(1)
    assert "no passages" in repr(why) and "No passages" in why._repr_html_()


def test_the_system_message_and_history_reach_the_model(tiny_chat):
    history = (Turn("user", "Hello there"), {"role": "assistant", "content": "Good day"})
    why = rc.explain(tiny_chat, QUESTION, PASSAGES, answer="Aul", system="Be brief.", history=history)
    assert all(text in why.credit.prompt.text for text in ("Be brief.", "Hello there", "Good day"))
    assert why.regions["history"] and "Earlier turns" in why._repr_html_()


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"view": "token"},
        {"graph": "direct"},
        {"graph": "feature", "view": "unit"},
        {"target": "contrast"},
    ],
)
def test_each_method_is_used_and_shown(tiny_chat, changes):
    method = rc.Method(nodes=8, **changes)
    why = rc.explain(tiny_chat, QUESTION, PASSAGES, answer="Aul", gold="Dessel", method=method)
    assert changes.items() <= why.graph.info.items() and '"graph":{"nodes":[[' in why._repr_html_()
    assert f"{why.passages[0].share:+.1%}  [1] Hesby" in repr(why) and "(wrong)" in repr(why)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"question": " "}, "question is empty"),
        ({"passages": "one passage"}, "must be a list"),
        ({"history": "hello"}, "must be a list"),
        ({"prompt": "long"}, "unknown prompt"),
        ({"method": "fast"}, "unknown recipe"),
        ({"method": "paper"}, "no transcoders"),
    ],
)
def test_bad_arguments_are_refused_before_a_model_is_loaded(changes, cause):
    with pytest.raises(InputError, match=cause):
        rc.explain(object(), **{"question": QUESTION, "passages": PASSAGES} | changes)


@pytest.mark.parametrize(("answer", "cause"), [(None, "window"), ("Aul", "window"), ("", "answer is empty")])
def test_what_cannot_be_traced_is_refused(tiny_chat, answer, cause):
    with pytest.raises(InputError, match=cause):
        rc.explain(tiny_chat, QUESTION, ["river " * 2000], answer=answer)


@pytest.fixture
def traces(monkeypatch, tmp_path):
    "An empty cache, and the text of each prompt that is traced."
    monkeypatch.setenv("RAG_CIRCUITS_CACHE", str(tmp_path / "cache"))
    seen = []

    def watched(model, response, *args, **options):
        seen.append(response.prompt.text)
        return trace(model, response, *args, **options)

    monkeypatch.setattr(explanation, "trace", watched)
    return seen


def many(model, *examples, style=BRIEF, **method):
    return list(batch.explain_many(model, examples, style=style, method=rc.Method(**method)))


def test_a_stored_explanation_equals_a_fresh_one(tiny_chat, traces):
    fresh = rc.explain(tiny_chat, QUESTION, PASSAGES, gold="Aul")
    for _ in range(2):
        [stored] = many(tiny_chat, fresh.example, style=Style())
        assert stored.passages == fresh.passages and stored._repr_html_() == fresh._repr_html_()
    assert len(traces) == 2


def test_labels_change_without_a_new_trace(tiny_chat, traces):
    passages = (replace(EXAMPLE.passages[0], source="new.md"),)
    many(tiny_chat, EXAMPLE)
    [why] = many(tiny_chat, replace(EXAMPLE, id="b", gold="Aul", passages=passages))
    assert (len(traces), why.example.id, why.correct, why.passages[0].source) == (1, "b", False, "new.md")


def test_nothing_stale_is_reused(tiny_chat, tiny_chat_folder, traces, monkeypatch):
    changes = [{}, {"question": "Why?"}, {"answer": "Aul"}, {"answer": None}, {"system": "Be brief."}]
    changes += [{"history": (Turn("user", "Hi"),)}, {"passages": (rc.Passage("It is on the Dessel."),)}]
    changes += [{"passages": (rc.Passage("It is on the Aul.", "Tarnwick"),)}]
    many(tiny_chat, *(replace(EXAMPLE, **change) for change in changes))
    many(tiny_chat, EXAMPLE, view="token")
    many(tiny_chat, EXAMPLE, style=replace(BRIEF, prompt="reasoning"))
    many(tiny_chat, replace(EXAMPLE, gold="Aul"), replace(EXAMPLE, gold="Hesby"), target="contrast")
    many(replace(tiny_chat, revision="other"), EXAMPLE)
    retemplated = rc.load_model(tiny_chat_folder, device="cpu", dtype="float32")
    retemplated.tokenizer.chat_template += "Well: "
    many(retemplated, EXAMPLE)
    for module, name in [(batch, "_VERSION"), (cache, "PROMPT_VERSION"), (batch, "TRACE_VERSION")]:
        monkeypatch.setattr(module, name, "next")
        many(tiny_chat, EXAMPLE)
    assert len(traces) == len(changes) + 9


@pytest.mark.parametrize("side", ["graph", "credit"])
def test_a_damaged_file_is_named_and_a_lost_one_is_made_again(tiny_chat, traces, tmp_path, side):
    many(tiny_chat, EXAMPLE)
    [file] = tmp_path.rglob(f"*.{side}.safetensors")
    file.write_bytes(b"damaged")
    assert str(file) in many(tiny_chat, EXAMPLE)[0].error
    file.unlink()
    assert many(tiny_chat, EXAMPLE)[0].answer == "Dessel" and len(traces) == 2


def test_a_batch_that_runs_out_of_memory_loses_one_example(tiny_chat, traces, monkeypatch):
    respond = batch.respond

    def fragile(model, examples, *args, **options):
        if any(example.question == "2?" for example in examples):
            raise RuntimeError("out of memory")
        return respond(model, examples, *args, **options)

    monkeypatch.setattr(batch, "respond", fragile)
    first, second, third = many(tiny_chat, *(rc.Example(n, f"{n}?") for n in "123"))
    assert second == Failure("RuntimeError: out of memory") and first.answer and third.answer


def test_a_model_with_no_tokenizer_fails_once(tiny_chat, traces):
    with pytest.raises(ModelError, match="tokenizer"):
        many(replace(tiny_chat, tokenizer=None), EXAMPLE)


def test_finished_examples_hold_no_tape_or_graph(tiny_chat, traces, monkeypatch):
    def alive(kind):
        return sum(type(thing) is kind for thing in gc.get_objects())

    def counted(*args, **options):
        counts.append((alive(Tape) - before[0], alive(Graph) - before[1]))
        return trace(*args, **options)

    gc.collect()
    counts, before = [], (alive(Tape), alive(Graph))
    monkeypatch.setattr(explanation, "trace", counted)
    monkeypatch.setattr(batch, "_CHUNK", 2)
    many(tiny_chat, *(rc.Example(str(n), f"{n}?") for n in range(6)))
    assert len(counts) == 6 and all(tapes <= 2 and graphs == 0 for tapes, graphs in counts)
