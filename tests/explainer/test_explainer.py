"""`rc.explain`, `rc.explain_log` and the cache behind them, on a tiny random model."""

import gc
from collections import deque
from dataclasses import replace

import numpy as np
import pytest

import rag_circuits as rc
from rag_circuits.checking.checker import Checker
from rag_circuits.core.errors import Failure, InputError, ModelError
from rag_circuits.core.example import Turn
from rag_circuits.core.findings import Check, Judged
from rag_circuits.core.graph import Graph
from rag_circuits.core.prompt import Region
from rag_circuits.explainer import batches, cache, steps
from rag_circuits.explainer.cache import cached_traces
from rag_circuits.models import forward
from rag_circuits.models.forward import Tape
from rag_circuits.models.generation import Response
from rag_circuits.tracing.trace import trace

QUESTION = "Which river flows through Tarnwick?"
PASSAGES = [
    "Hesby is a port on the river Aul.",
    {"title": "Tarnwick", "text": "It is on the Dessel.", "source": "towns.md", "rank": 7, "score": 0.5},
    rc.Passage(""),
]
EXAMPLE = rc.Example("a", QUESTION, (rc.Passage("It is on the Dessel.", "Tarnwick"),), answer="Dessel")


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


def test_a_cut_off_answer_is_not_graded(tiny_chat, monkeypatch):
    def explained(cut_off):
        def responses(*args, **options):
            return ((n, replace(each, cut_off=cut_off)) for n, each in cache.responses(*args, **options))

        monkeypatch.setattr(steps, "responses", responses)
        return rc.explain(tiny_chat, QUESTION, PASSAGES, gold="Aul")

    assert explained(cut_off=False).correct is False
    cut = explained(cut_off=True)
    assert cut.correct is None and "cut off" in repr(cut)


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
        ({"corpus": ["A passage."]}, "repair=True"),
        ({"detector": "missing.safetensors"}, "no such file"),
        ({"template": "{question} {context}", "messages": "Hi"}, "not both"),
    ],
)
def test_bad_arguments_are_refused_before_a_model_is_loaded(changes, cause):
    with pytest.raises(InputError, match=cause):
        rc.explain(object(), **{"question": QUESTION, "passages": PASSAGES} | changes)


def test_a_question_too_long_to_answer_is_refused(tiny_chat):
    with pytest.raises(InputError, match="window"):
        rc.explain(tiny_chat, QUESTION, ["river " * 2000])


@pytest.fixture
def traces(monkeypatch, tmp_path):
    "An empty cache, and the text of each prompt that is traced."
    monkeypatch.setenv("RAG_CIRCUITS_CACHE", str(tmp_path / "cache"))
    seen = []

    def watched(model, response, *args, **options):
        seen.append(response.prompt.text)
        return trace(model, response, *args, **options)

    monkeypatch.setattr(cache, "trace", watched)
    return seen


def many(model, *examples, prompt="short", **method):
    return list(rc.Explainer(model, prompt=prompt, method=rc.Method(**method)).explain_records(examples))


@pytest.mark.parametrize("answer", [None, "It is the Aul. It is wide [1]."])
def test_a_stored_explanation_equals_a_fresh_one_and_needs_no_pass(tiny_chat, traces, monkeypatch, answer):
    fresh = rc.explain(tiny_chat, QUESTION, PASSAGES, answer=answer, gold="Aul")
    monkeypatch.setattr(Tape, "__init__", lambda *_, **__: pytest.fail("the model was run again"))
    record = {"question": QUESTION, "passages": PASSAGES, "gold": "Aul"} | (
        {"answer": answer} if answer else {}
    )
    [stored] = rc.explain_log(tiny_chat, [record])
    assert (stored.passages, stored.sentences, stored.risk) == (fresh.passages, fresh.sentences, fresh.risk)
    assert stored._repr_html_() == fresh._repr_html_() and len(traces) == 1


def test_one_answer_and_a_log_take_the_same_options(tiny_chat):
    options = {"template": "{context}\nQ: {question}", "passage_format": "<{n}> {text}", "verify": True}
    options |= {"control": rc.Control(), "by_sentence": False}
    one = rc.explain(tiny_chat, QUESTION, PASSAGES, answer="Aul", **options)
    log = [{"q": asked, "passages": PASSAGES, "answer": "Aul"} for asked in (QUESTION, "Why?")]
    [logged] = rc.explain_log(tiny_chat, log, columns="question=q", limit=1, **options)
    assert "<1> Hesby" in one.credit.prompt.text and one.credit.prompt.control and one.sentences == ()
    assert one.diagnosis.verification and (one.diagnosis, one.passages) == (logged.diagnosis, logged.passages)


def test_an_experiment_prunes_one_cached_trace_in_several_ways(tiny_chat, traces):
    [why] = many(tiny_chat, EXAMPLE)
    loose, tight = cached_traces(
        tiny_chat, Response(why.credit.prompt), [rc.Method(), rc.Method(max_edges=3)]
    )
    assert np.array_equal(loose.graph.edges, why.graph.edges) and len(tight.graph.edges) < len(
        why.graph.edges
    )
    assert len(traces) == 2


def test_each_answer_is_counted_as_it_finishes(tiny_chat, traces):
    records = [replace(EXAMPLE, question=f"{n}?") for n in range(4)] + [Failure("not JSON")]
    counted = []
    found = rc.Explainer(tiny_chat).explain_records(records, lambda n: counted.append((n, len(traces))))
    assert list(found)[-1] == records[-1] and counted == [(1, traced) for traced in range(5)]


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
    many(tiny_chat, EXAMPLE, prompt="reasoning")
    many(tiny_chat, replace(EXAMPLE, gold="Aul"), replace(EXAMPLE, gold="Hesby"), target="contrast")
    many(replace(tiny_chat, revision="other"), EXAMPLE)
    retemplated = rc.load_model(tiny_chat_folder, device="cpu", dtype="float32")
    retemplated.tokenizer.chat_template += "Well: "
    many(retemplated, EXAMPLE)
    monkeypatch.setattr(cache, "TRACE_VERSION", "next")
    many(tiny_chat, EXAMPLE)
    assert len(traces) == len(changes) + 7


def test_a_new_version_of_the_prompts_generates_again(tiny_chat, empty_cache, monkeypatch):
    many(tiny_chat, replace(EXAMPLE, answer=None))
    before = len(list(empty_cache.glob("answers/*/*")))
    monkeypatch.setattr(cache, "PROMPT_VERSION", "next")
    many(tiny_chat, replace(EXAMPLE, answer=None))
    assert len(list(empty_cache.glob("answers/*/*"))) == 2 * before > 0


@pytest.mark.parametrize("store", ["answers", "traces", "windows"])
def test_a_damaged_entry_is_noticed_and_made_again(tiny_chat, traces, tmp_path, store):
    [first] = many(tiny_chat, example := replace(EXAMPLE, answer=None))
    file = min(tmp_path.glob(f"cache/{store}/*/*"))
    file.write_bytes(damaged := file.read_bytes()[:-4] + b"1234")
    with pytest.warns(UserWarning, match="damaged"):
        [again] = many(tiny_chat, example)
    assert (again.answer, again.cause, len(traces)) == (first.answer, first.cause, 1 + (store == "traces"))
    assert again.passages[0].share == pytest.approx(first.passages[0].share, abs=1e-4)
    assert again.risk == pytest.approx(first.risk, abs=1e-4) and file.read_bytes() != damaged


def test_a_batch_that_runs_out_of_memory_loses_one_example(tiny_chat, traces, monkeypatch):
    respond = cache.respond

    def fragile(model, examples, *args, **options):
        if any(example.question == "2?" for example in examples):
            raise RuntimeError("out of memory")
        return respond(model, examples, *args, **options)

    monkeypatch.setattr(cache, "respond", fragile)
    first, second, third = many(tiny_chat, *(rc.Example(n, f"{n}?") for n in "123"))
    assert second == Failure("RuntimeError: out of memory", "2", "2?") and first.answer and third.answer


def test_a_model_with_no_tokenizer_fails_once(tiny_chat, traces):
    with pytest.raises(ModelError, match="tokenizer"):
        many(replace(tiny_chat, tokenizer=None), EXAMPLE)


def test_memory_holds_one_chunk_of_a_log(tiny_chat, traces, monkeypatch):
    def alive(kind):
        return sum(type(thing) is kind for thing in gc.get_objects())

    def counted(*args, **options):
        counts.append((alive(Tape) - before[0], alive(Graph) - before[1]))
        return trace(*args, **options)

    gc.collect()
    counts, before = [], (alive(Tape), alive(Graph))
    monkeypatch.setattr(cache, "trace", counted)
    monkeypatch.setattr(batches, "_CHUNK", 2)
    deque(rc.Explainer(tiny_chat).explain_records(rc.Example(str(n), f"{n}?") for n in range(6)), 0)
    assert len(counts) == 6 and all(tapes <= 2 and graphs <= 1 for tapes, graphs in counts)


def test_fast_gives_the_same_verdicts_with_no_graph(tiny_chat, tmp_path, monkeypatch):
    found = []
    for fast in (False, True):
        monkeypatch.setenv("RAG_CIRCUITS_CACHE", str(tmp_path / str(fast)))
        answer = "It is on the Dessel. It has 14 bridges and a famous castle."
        found.append(rc.explain(tiny_chat, QUESTION, PASSAGES, answer=answer, fast=fast))
    whole, fast = found
    assert whole.spans and (fast.verdict, fast.spans) == (whole.verdict, whole.spans)
    assert fast.risk == pytest.approx(whole.risk, abs=1e-3) and whole.graph and fast.graph is None


def test_answers_with_the_same_passages_share_a_pass_over_them(tiny_chat, empty_cache, monkeypatch):
    supported = Check("supported", 0.0, (Judged(0, 3, "supported", 0.0, "Aul"),))
    monkeypatch.setattr(Checker, "__call__", lambda _, readings: [supported] * len(readings))
    read, real = [], forward._advance
    monkeypatch.setattr(
        forward,
        "_advance",
        lambda t, chunks, *a, **k: read.extend(map(len, chunks)) or real(t, chunks, *a, **k),
    )
    base = {"question": QUESTION, "passages": ["The Dessel floods in spring. " * 90]}
    found = rc.explain_log(tiny_chat, [base | {"answer": a} for a in ("Aul", "Dessel", "Thames")], fast=True)
    assert 1 < sum(read) / len(found[0].credit.prompt) < 2
