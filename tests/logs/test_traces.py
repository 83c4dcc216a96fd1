"""Trace exports: chat messages, spans, and the choice of the answer."""

import copy
import gzip
import json
import random
import sys
from pathlib import Path

import pytest
from invented_traces import (
    A2,
    ALL,
    ANSWER,
    CALL,
    HESBY,
    NOTES,
    ORLOP,
    Q2,
    TARNWICK,
    A,
    Q,
    chat,
    core,
    find,
    llm,
    said,
    step,
    trace,
)

from rag_circuits.core.errors import Failure, InputError
from rag_circuits.core.own_prompts import not_found
from rag_circuits.logs.files import Record
from rag_circuits.logs.messages import as_messages, request_messages, response_message
from rag_circuits.logs.read import read_log
from rag_circuits.logs.spans import is_span
from rag_circuits.logs.traces import trace_records

DATA = Path(__file__).parents[1] / "data"
PIPELINES = DATA / "traces/pipelines"


def prompt_of(example):
    return "\n".join(text for _, text in example.prompt.messages)


# Exports that the tools' own SDKs wrote

EXPORTS = sorted(file for file in (DATA / "traces").iterdir() if file.suffix not in (".py", ".md", ""))


@pytest.mark.parametrize("file", EXPORTS, ids=lambda file: file.name)
def test_an_export_gives_the_answers_and_names_the_incomplete_traces(file):
    found = list(read_log(file))
    whole = sorted((e for e in found if not isinstance(e, Failure)), key=lambda e: -len(e.passages))
    assert core(whole) == core(read_log(DATA / "logs/plain.jsonl"))
    assert all(e.passages[0].source == "doc0.md" and e.prompt and not not_found(e) for e in whole)
    assert not any(e.notes for e in whole)
    bad = [record for record in found if isinstance(record, Failure)]
    assert all(record.incomplete and record.id in record.error for record in bad)
    assert sorted(record.error.split("has no ")[1].split()[0] for record in bad) == [
        "generation",
        "retrieval",
    ]


@pytest.mark.parametrize("export", ["langsmith.jsonl", "otlp.json", "mlflow.jsonl"])
def test_langchain_pipelines_read_alike_from_each_tool(export):
    found = list(read_log(PIPELINES / f"langchain_{export}.gz"))
    assert (
        core(found[:7])
        == [
            (Q, ALL, A),  # an agent whose search is a tool
            (Q, ALL[:2], A),  # a graph that grades, searches again and reviews
            (Q, [TARNWICK], A),  # a compression retriever
            (Q, [TARNWICK, HESBY, ORLOP], A),  # an ensemble
            (Q, ALL, A),  # a multi-query retriever
            (Q, ALL, A),  # a fallback after a failed call
            (Q, ALL, A),  # a stream
        ]
    )
    assert sorted(core(found[7:])) == [(Q, ALL, A), (Q2, ALL[:2], A2)]  # a batch, run in parallel
    assert all(e.passages[0].source.startswith("doc") and not e.notes and not not_found(e) for e in found)
    assert [e.id for e in found[7:]] == [f"{found[7].metadata['trace_id']}-{n}" for n in (1, 2)]


@pytest.mark.parametrize("export", ["otlp.json", "mlflow.jsonl"])
def test_llamaindex_gives_the_real_prompt_and_none_for_a_refine_chain(export):
    compact, refined, streamed = found = list(read_log(PIPELINES / f"llamaindex_{export}.gz"))
    assert core(found) == [(Q, ALL, A)] * 3
    assert all(NOTES in prompt_of(e) and not e.notes for e in (compact, streamed))
    assert refined.prompt is None and "several steps" in " ".join(refined.notes)


@pytest.mark.parametrize(
    ("export", "answers"),
    [
        ("genai_otlp.json", 3),
        ("genai_console.json", 3),
        ("genai_events_otlp.json", 2),
        ("genai_events_console.json", 2),
        ("numbered_otlp.json", 2),
        ("openai_mlflow.jsonl", 3),
        ("openai_mlflow_table.csv", 3),
        ("openai_mlflow_table.json", 3),
    ],
)
def test_opentelemetry_and_mlflow_exports(export, answers):
    found = list(read_log(PIPELINES / f"{export}.gz"))
    assert core(found) == [(Q, ALL, A)] * answers
    assert {e.prompt.messages for e in found} == {(("system", "\n".join(ALL)), ("user", Q))}
    assert all(
        e.metadata["model"] == "mock" and e.passages[1].source == "doc1.md" and not e.notes for e in found
    )


# Messages

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (["human", "Hi"], ("user", "Hi")),
        ({"role": "system", "parts": [{"type": "text", "content": "Hi"}]}, ("system", "Hi")),
        ({"parts": [{"text": "Hi"}, {"inline_data": {"data": "AA=="}}]}, ("user", "Hi")),
        ({"role": "model", "parts": [{"text": "Hm", "thought": True}, {"text": "Hi"}]}, ("assistant", "Hi")),
        ({"role": "user", "content": [IMAGE, {"type": "input_text", "text": "Hi"}]}, ("user", "Hi")),
        ({"role": "user", "blocks": [{"block_type": "text", "text": "Hi"}]}, ("user", "Hi")),
        ({"_role": "user", "_content": [{"text": "Hi"}]}, ("user", "Hi")),
        ({"role": "user", "content": [{"guardContent": {"text": {"text": "Hi"}}}]}, ("user", "Hi")),
        (
            {
                "role": "user",
                "content": [{"type": "search_result", "title": "T", "content": [{"text": "P"}]}, "Hi"],
            },
            ("user", "T\nP\nHi"),
        ),
        (
            {"role": "user", "content": [{"document": {"name": "T", "source": {"text": "P"}}}]},
            ("user", "T\nP"),
        ),
        ({"role": "user", "content": [{"type": "tool_result", "content": [{"text": "P"}]}]}, ("tool", "P")),
        (
            {"role": "user", "content": [{"toolResult": {"content": [{"json": {"a": "é"}}]}}]},
            ("tool", '{"a": "é"}'),
        ),
        ({"role": "user", "parts": [{"functionResponse": {"response": {"a": 1}}}]}, ("tool", '{"a": 1}')),
        ({"role": "tool", "parts": [{"type": "tool_call_response", "response": "P"}]}, ("tool", "P")),
        (
            {"role": "tool", "content": [{"title": "T", "body": "P"}]},
            ("tool", '[{"title": "T", "body": "P"}]'),
        ),
        ({"type": "function_call_output", "output": "P"}, ("tool", "P")),
        (
            {"role": "assistant", "content": "Hm", "tool_calls": [CALL]},
            ("assistant", 'Hm\n[{"name": "search"}]'),
        ),
    ],
)
def test_each_providers_message_gives_its_role_and_text(message, expected):
    assert as_messages([{"type": "reasoning", "summary": []}, message]) == (expected,)


def test_a_message_with_an_unknown_role_is_refused():
    with pytest.raises(InputError, match=r"role of message 2 must be .* not 'narrator'"):
        as_messages([["user", "Hi"], {"role": "narrator", "content": "Hi"}])


@pytest.mark.parametrize(
    "request_",
    [
        {"system": [{"type": "text", "text": "S"}], "messages": [{"role": "user", "content": "U"}]},
        {"instructions": "S", "input": "U"},
        {"contents": "U", "config": {"system_instruction": "S"}},
        {"contents": [{"parts": [{"text": "U"}]}], "systemInstruction": {"parts": [{"text": "S"}]}},
        {"args": [], "kwargs": {"messages": [["system", "S"], ["user", "U"]]}},
        {"messages": [[{"type": "system", "content": "S"}, {"type": "human", "content": "U"}]]},
    ],
)
def test_each_providers_request_gives_its_system_message(request_):
    assert [(m.role, m.text) for m in request_messages(json.dumps(request_))] == [
        ("system", "S"),
        ("user", "U"),
    ]


PIECES = ["The ", "Dessel."]
RESPONSES = {
    "choices": {"choices": [{"message": said(A)}, {"message": said(A2)}]},
    "thinking": said({"type": "thinking", "thinking": "Hm"}, *({"type": "text", "text": t} for t in PIECES)),
    "think tags": {"output": f"<think>The Aul?</think>\n{A}"},
    "hosted search": {"output": [said("I'll look."), {"type": "file_search_call"}, said(A)]},
    "commentary": {"output": [said(A), said("Done.", phase="commentary")]},
    "gemini": {
        "candidates": [
            {"content": {"role": "model", "parts": [{"text": "Hm", "thought": True}, {"text": A}]}}
        ]
    },
    "bedrock": {
        "output": {"message": said({"reasoningContent": {"reasoningText": {"text": "Hm"}}}, {"text": A})}
    },
    "bedrock citations": said({"citationsContent": {"content": [{"text": A}], "citations": []}}),
    "ollama": {"model": "m", "response": A, "thinking": "Hm"},
    "text chunks": {"output": PIECES},
    "openai chunks": [{"choices": [{"delta": {"content": t}}]} for t in PIECES] + [{"choices": []}],
    "langchain chunks": [{"type": "AIMessageChunk", "content": t} for t in PIECES],
    "anthropic chunks": [
        {"type": "content_block_delta", "delta": {"type": "thinking_delta", "thinking": "Hm"}},
        *({"type": "content_block_delta", "delta": {"type": "text_delta", "text": t}} for t in PIECES),
    ],
    "responses chunks": [
        {"type": "response.output_text.delta", "delta": A},
        {"type": "response.completed", "response": {"output": [said(A)]}},
    ],
}


@pytest.mark.parametrize("form", RESPONSES)
def test_each_providers_response_gives_the_visible_text(form):
    assert (
        response_message(RESPONSES[form]).answer == response_message(json.dumps(RESPONSES[form])).answer == A
    )


# The choice of the answer


def read(*steps, **ends):
    return list(read_log([trace(*steps, **ends)]))


HELPERS = {
    "rewriter": [llm(f"Search for: {Q}", "Tarnwick river"), find("Tarnwick river"), ANSWER],
    "grader before": [find(Q), *(llm(f"{text}\n{Q}", "yes") for text in ALL), ANSWER],
    "prose grader before": [find(Q), llm(f"{NOTES}\n{Q} Do they help?", "They look useful."), ANSWER],
    "grader after": [find(Q), ANSWER, llm(f"{NOTES}\n{Q}", '```json\n{"binary_score": "yes"}\n```')],
    "score after": [find(Q), ANSWER, llm(f"{NOTES}\n{Q}", "Score: 0.9")],
    "prose judge after": [find(Q), ANSWER, llm(f"{NOTES}\n{Q}\n{A}", "The notes bear this out.")],
    "named judge": [
        find(Q),
        ANSWER,
        step("chain", {}, {}, llm(f"{NOTES}\n{Q}", "Good."), name="judge_context"),
    ],
    "instructed judge": [find(Q), ANSWER, llm(f"You are a strict grader.\n{NOTES}\n{Q}", "Good notes.")],
    "judge in the chat": [
        find(Q),
        ANSWER,
        llm([["system", NOTES], ["user", Q], ["assistant", A], ["user", "Is that supported?"]], "yes"),
    ],
    "title": [find(Q), ANSWER, llm("Name this chat.", "Rivers")],
    "echoing guardrail": [find(Q), ANSWER, llm(f"Repeat if polite: {A}", A)],
    "typed guardrail": [find(Q), ANSWER, step("guardrail", {}, {}, llm(f"{NOTES}\n{Q}", "Nothing harmful."))],
    "retry": [find(Q), llm(f"{NOTES}\n{Q}", "The D", error="cut off"), ANSWER],
    "wrapper": [find(Q), llm("Template(notes, question)", A, ANSWER)],
    "wrapper around a call with no content": [find(Q), ANSWER | {"child_runs": [step("llm")]}],
    "wrapper that has the stream's text": [find(Q), llm("Template", A, ANSWER | {"outputs": None})],
    "tool call": [find(Q), llm(f"{NOTES}\n{Q}", said("One moment.", tool_calls=[CALL])), ANSWER],
    "second search": [
        find(Q, ["Varn has a market."]),
        llm(f"Varn has a market.\n{Q}", "no"),
        llm(f"Try again: {Q}", "Tarnwick river"),
        find("Tarnwick river"),
        ANSWER,
    ],
    "failed retriever": [step("retriever", {"query": Q}, error="timeout"), find(Q), ANSWER],
    "two retrievers": [find(Q, ALL[:2]), find(Q, ALL[1:]), ANSWER],
    "reranker after": [find(Q, [*ALL, "Varn has a market."]), step("chain", {}, ALL, name="rerank"), ANSWER],
    "model inside a retriever": [find(Q, ALL, find(Q, ["Varn."]), llm(f"{NOTES}\n{Q}", "Keep all.")), ANSWER],
    "untyped retriever": [step("chain", {"question": Q}, {"context": ALL}, name="retrieve"), ANSWER],
}


@pytest.mark.parametrize(
    "shown", [None, A, {"state": {"final": A, "ok": "yes"}}], ids=["silent", "text", "state"]
)
@pytest.mark.parametrize("pipeline", HELPERS)
def test_helpers_are_never_the_answer(pipeline, shown):
    [found] = read(*HELPERS[pipeline], asked={"question": Q}, shown=shown)
    assert core([found]) == [(Q, ALL, A)] and found.prompt.messages == (("user", ANSWER["inputs"]["prompt"]),)
    assert not (shown and found.notes) and found.id == "1"


def test_an_unclear_choice_gets_a_note_and_the_traces_output_settles_it():
    steps = find(Q), llm(f"{NOTES}\n{Q}", A2), ANSWER
    [guessed], [settled] = read(*steps), read(*steps, shown=f"{A2}\n\nSources: atlas")
    assert guessed.answer == A and "which of 2 model calls" in guessed.notes[0] and A2 in guessed.notes[0]
    assert settled.answer == A2 and not settled.notes
    [replaced] = read(find(Q), ANSWER, shown={"answer": "Sorry, I can't help."})
    assert replaced.answer == A and "may have seen other text" in replaced.notes[0]


@pytest.mark.parametrize("shown", [None, "No"])
def test_a_bare_no_can_be_the_answer(shown):
    question = "Is Hesby on the Dessel?"
    steps = find(question), llm(f"{NOTES}\n{question}", "No"), llm(f"Grade the answer. {NOTES} No", "yes")
    assert core(read(*steps, shown=shown)) == [(question, ALL, "No")]


@pytest.mark.parametrize(
    "reply",
    [
        json.dumps({"answer": A, "citations": [2]}),
        said(tool_calls=[{"function": {"name": "Cited", "arguments": json.dumps({"answer": A})}}]),
        f"Thought: the second note says.\nFinal Answer: {A}",
    ],
)
def test_the_answer_is_the_part_of_a_structured_reply_that_was_shown(reply):
    [found] = read(
        find(Q), llm(f"{NOTES}\n{Q}", said(reply) if isinstance(reply, str) else reply), shown={"answer": A}
    )
    assert found.answer == A and "part of the model's reply" in found.notes[0]


def test_json_that_holds_more_than_grades_is_an_answer():
    reply = '{"river": "Dessel", "score": 0.9}'
    steps = (
        find(Q),
        llm(f"{NOTES}\n{Q}", said(reply)),
        llm(f"{NOTES}\n{Q}", said('{"ok": true, "why": "Note 2."}')),
    )
    assert core(read(*steps)) == [(Q, ALL, reply)]


def test_a_draft_and_its_critique_in_the_output_are_no_second_answer():
    draft, revised = llm(f"{NOTES}\n{Q}", "The Aul, I think."), llm(f"{NOTES}\n{Q}\nThe Aul, I think.", A)
    assert core(read(find(Q), draft, revised, shown={"draft": "The Aul, I think.", "final": A})) == [
        (Q, ALL, A)
    ]
    [found] = read(find(Q), ANSWER, llm(f"{NOTES}\n{A}", "It holds up."), shown=[A, "It holds up."])
    assert found.answer == A and "It holds up." in found.notes[0]


@pytest.mark.parametrize(
    "calls",
    [
        [step("llm", {"prompt": Q, "documents": ALL}, {"text": A})],
        [llm("Template('{notes} {question}')", A)],
        [step("llm", {"messages": [{"role": "narrator", "content": NOTES}]}, {"text": A})],
        [
            llm(f"{TARNWICK}\n{Q}", "Dessel, I think."),
            llm([["user", Q], ["ai", "Dessel, I think."], ["user", ORLOP]], A),
        ],
        [llm(f"{NOTES}\n{Q}", "La Dessel, oui."), llm("In English: La Dessel, oui.", A)],
    ],
    ids=["documents apart", "template", "unknown role", "refine", "translation"],
)
def test_a_prompt_that_is_not_what_read_the_passages_is_not_traced(calls):
    [found] = read(find(Q), *calls, asked=Q, shown=A)
    assert core([found]) == [(Q, ALL, A)] and found.prompt is None and "another prompt" in found.notes[-1]


FIRST, SECOND = llm(chat(f"{TARNWICK} {ORLOP}", Q), A), llm(chat(f"{HESBY} {ORLOP}", Q2), A2)
FIND_FIRST, FIND_SECOND = find(Q, [TARNWICK, ORLOP]), find(Q2, [HESBY, ORLOP])
TURNS = {
    "in a row": [FIND_FIRST, FIRST, FIND_SECOND, SECOND],
    "interleaved": [FIND_FIRST, FIND_SECOND, FIRST, SECOND],
    "each graded": [
        FIND_FIRST,
        FIRST,
        llm(f"{A} True?", "yes"),
        FIND_SECOND,
        SECOND,
        llm(f"{A2} True?", "yes"),
    ],
    "with history": [FIND_FIRST, FIRST, FIND_SECOND, llm(chat(f"{HESBY} {ORLOP}", Q, A, Q2), A2)],
    "condensed": [FIND_FIRST, FIRST, llm(f"{Q}\n{A}\nAnd Hesby?", Q2), FIND_SECOND, SECOND],
    "history as text": [FIND_FIRST, FIRST, FIND_SECOND, llm(f"{Q}\n{A}\n{HESBY} {ORLOP}\n{Q2}", A2)],
    "in branches": [
        step("chain", Q, A, find("first", [TARNWICK, ORLOP]), FIRST | {"start_time": 90}),
        step("chain", Q2, A2, find("second", [HESBY, ORLOP]), SECOND | {"start_time": 91}),
    ],
}


@pytest.mark.parametrize("shown", [None, [A, A2], A2, [A, "Aul"]], ids=["silent", "both", "last", "edited"])
@pytest.mark.parametrize("layout", TURNS)
def test_each_turn_is_a_record_with_its_own_question_and_passages(layout, shown):
    found = read(*TURNS[layout], shown=shown)
    assert core(found) == [(Q, [TARNWICK, ORLOP], A), (Q2, [HESBY, ORLOP], A2)]
    assert [(e.id, e.metadata["trace_id"]) for e in found] == [("1-1", "1"), ("1-2", "1")]


def test_follow_ups_equal_answers_and_rival_models_are_records_too():
    assert core(read(find(Q), llm(chat(NOTES, Q), A), llm(chat(NOTES, Q, A, Q2), A2))) == [
        (Q, ALL, A),
        (Q2, ALL, A2),
    ]
    same = [each for q in (Q, Q2) for each in (find(q), llm(chat(NOTES, q), "I don't know."))]
    assert [e.question for e in read(*same, shown=["I don't know."] * 2)] == [Q, Q2]
    both = read(find(Q), ANSWER, llm(f"{NOTES}\n{Q}", A2), asked=Q, shown={"small": A, "large": A2})
    assert core(both) == [(Q, ALL, A), (Q, ALL, A2)]
    good, failed = read(FIND_FIRST, FIRST, FIND_SECOND, llm(chat(HESBY, Q2), None, error="rate limit"))
    assert (good.answer, failed.answer, failed.notes) == (A, "", ("The generation failed: rate limit",))


@pytest.mark.parametrize("shown", [None, "The Dessel and the Aul."])
def test_answers_to_sub_questions_are_steps_toward_one_answer(shown):
    question, answer = "Name both rivers.", "The Dessel and the Aul."
    plan, final = llm(question, f"1. {Q}\n2. {Q2}"), llm(f"{A}\n{A2}\n{question}", answer)
    [found] = read(plan, FIND_FIRST, FIRST, FIND_SECOND, SECOND, final, asked=question, shown=shown)
    assert core([found]) == [(question, [TARNWICK, ORLOP, HESBY], answer)] and "several steps" in str(
        found.notes
    )


@pytest.mark.parametrize(
    "result", [NOTES, json.dumps(ALL), json.dumps({"results": [{"content": t} for t in ALL]})]
)
@pytest.mark.parametrize("tool_span", [True, False])
def test_an_agents_tool_result_gives_the_passages(result, tool_span):
    calling = said("Let me look.", tool_calls=[CALL])
    tools = [step("tool", {"input": "Tarnwick"}, {"output": result}, name="gazetteer")] * tool_span
    found = read(llm([["user", Q]], calling), *tools, llm([["user", Q], calling, ["tool", result]], A))
    assert core(found) == [(Q, ALL, A)]


@pytest.mark.parametrize("flattened", [False, True])
@pytest.mark.parametrize("observation", [NOTES, "It is on the Dessel."], ids=["retriever", "query engine"])
def test_a_react_agents_answer_is_its_last_line(observation, flattened):
    def sent(*turns):
        messages = chat("Use the tools.", *turns)
        return (
            "".join(f"{role}: {text}\n" for role, text in messages) + "assistant: " if flattened else messages
        )

    action = "Thought: look.\nAction: atlas\nAction Input: Tarnwick"
    engine = [llm(f"{NOTES}\nTarnwick", observation)] * (observation != NOTES)
    tool = step("tool", "Tarnwick", observation, find("Tarnwick"), *engine)
    last = llm(sent(Q, action, f"Observation: {observation}"), f"Thought: done.\nAnswer: {A}")
    assert core(read(llm(sent(Q), action), tool, last)) == [(Q, ALL, A)]


def test_documents_in_a_prompt_are_passages_and_an_image_gets_a_note():
    documents = [{"type": "document", "source": {"type": "text", "data": text}} for text in ALL]
    [found] = read(llm([{"role": "user", "content": [*documents, IMAGE, {"type": "text", "text": Q}]}], A))
    assert core([found]) == [(Q, ALL, A)] and "not text (image_url)" in found.notes[0]


def test_a_passage_that_the_prompt_dropped_stays_in_the_record():
    [found] = read(find(Q, [HESBY]), find(Q, [TARNWICK]), llm(f"{HESBY}\n{Q}", A2))
    assert core([found]) == [(Q, [HESBY, TARNWICK], A2)] and TARNWICK not in prompt_of(found)
    assert core(read(find(Q, []), llm(Q, "I don't know."))) == [(Q, [], "I don't know.")]


@pytest.mark.parametrize(
    "documents",
    [
        [[{"page_content": text}, 0.5] for text in ALL],
        {"ids": [["a", "b", "c"]], "documents": [ALL]},
        {"matches": [{"id": "a", "metadata": {"text": text}} for text in ALL]},
        {"retrievalResults": [{"content": {"text": text}} for text in ALL]},
        {"output": NOTES},
    ],
)
def test_vector_stores_documents_are_read(documents):
    assert core(read(step("retriever", Q, documents), ANSWER)) == [(Q, ALL, A)]


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        ([find(Q), llm(f"{NOTES}\n{Q}", '{"relevant": "no"}')], "only grades or queries"),
        ([find(Q), llm(f"{NOTES}\n{Q}", "The", error="rate\nlimit")], "failed: rate limit"),
        ([find(Q), llm(NOTES, said("One moment.", tool_calls=[CALL]))], "only called tools"),
        ([find(Q), step("llm")], "recorded no text"),
        ([step("retriever", Q, error="timeout"), ANSWER], "retrieval failed: timeout"),
        ([find(Q, [{"id": "a", "score": 1}]), ANSWER], "no documents with text"),
        ([find(None), ANSWER], "no question"),
        ([find(Q), ANSWER | {"parent_run_id": "3"}], "form a loop"),
    ],
)
def test_a_trace_with_no_answer_says_why(steps, reason):
    [found] = read(*steps)
    assert found.incomplete and found.id == "1" and reason in found.error


def test_records_that_are_not_whole_spans_are_named():
    summary = {"id": "t", "timestamp": "2026-01-01", "input": Q, "output": A, "observations": ["o1", "o2"]}
    orphan, plain, bare = read_log([step("llm", {}, {}, parent_run_id="z"), {"question": Q}, summary])
    assert "row 1: a span has no trace id" in orphan.error and "row 2: the record has no" in plain.error
    assert "export the observations" in bare.error
    assert not is_span({"trace_id": "t", "question": Q, "passages": ALL, "spans": [{"start": 0, "end": 3}]})


def test_times_are_compared_as_times_and_an_untyped_first_span_is_no_root():
    def observation(kind, name, time, given, result):
        return {
            "traceId": "t",
            "type": kind,
            "name": name,
            "startTime": time,
            "input": given,
            "output": result,
        }

    retrieval = observation("SPAN", "retrieval", "2026-01-01T00:00:01Z", Q, ALL)
    generation = observation("GENERATION", "chat", "2026-01-01T00:00:01.5Z", f"{NOTES}\n{Q}", A)
    assert core(read_log([generation, retrieval])) == [(Q, ALL, A)]


@pytest.mark.parametrize(
    "events",
    [
        {
            "gen_ai.user.message": {"content": f"{NOTES}\n{Q}"},
            "gen_ai.choice": {"message": json.dumps([{"text": A}])},
        },
        {
            "gen_ai.content.prompt": {
                "gen_ai.prompt": json.dumps([{"role": "user", "content": f"{NOTES}\n{Q}"}])
            },
            "gen_ai.content.completion": {"gen_ai.completion": json.dumps([said(A)])},
        },
    ],
)
def test_genai_messages_in_span_events(events):
    def span(id, operation, attributes, **more):
        attributes = {"gen_ai.operation.name": operation, **attributes}
        return {
            "name": operation,
            "context": {"trace_id": "t", "span_id": id},
            "attributes": attributes,
            **more,
        }

    retrieval = span("1", "retrieval", {"gen_ai.retrieval.query.text": Q, "gen_ai.retrieval.documents": ALL})
    generation = span("2", "chat", {}, events=[{"name": name, "attributes": a} for name, a in events.items()])
    [found] = read_log([retrieval, generation])
    assert core([found]) == [(Q, ALL, A)] and prompt_of(found) == f"{NOTES}\n{Q}"


# Cost and damage


def many_turns(n):
    def turn(i):
        question, passage = (
            f"Where is town {i}?",
            f"The atlas, in its second edition, says: town {i} is on river {i}.",
        )
        return find(question, [passage, ORLOP]), llm(f"{passage} {ORLOP} {question}", f"On river {i}.")

    return [each for i in range(n) for each in turn(i)]


def many_graders(n):
    passages = [f"Town {i} is on river {i}." for i in range(n)]
    graders = [llm(f"{passage} {Q}", f"Note {i} may help.") for i, passage in enumerate(passages)]
    return [find(Q, passages), *graders, llm(f"{' '.join(passages)} {Q}", A)]


def many_searches(n):
    return [
        *(find(f"query {i}", [f"Town {i}."]) for i in range(n)),
        *(llm(Q, f"Draft {i}.") for i in range(n)),
    ]


@pytest.mark.parametrize("steps", [many_turns, many_graders, many_searches])
def test_ten_times_the_spans_run_ten_times_the_lines(steps):
    def lines_run(n):
        record, count, previous = Record(1, "runs", trace(*steps(n))), 0, sys.gettrace()

        def counter(*_):
            nonlocal count
            count += 1
            return counter

        sys.settrace(counter)
        try:
            assert not any(found.problem for found in trace_records([record]))
        finally:
            sys.settrace(previous)
        return count

    lines_run(1)  # compiles the regular expressions
    assert lines_run(150) < 11 * lines_run(15)


def test_a_chain_of_spans_may_be_very_deep():
    runs = [
        {"trace_id": "0", "id": str(n), "parent_run_id": n and str(n - 1), **step("chain")}
        for n in range(1200)
    ]
    leaves = [run | {"trace_id": "0", "parent_run_id": "1199"} for run in (find(Q), ANSWER)]
    assert core(read_log([*runs, *leaves])) == [(Q, ALL, A)]


def damaged(value, rng):
    "A copy with one value, at any depth, replaced by one of another shape."
    if isinstance(value, str) and value.startswith(('{"', '[{"')) and rng.random() < 0.8:
        return json.dumps(damaged(json.loads(value), rng))
    if isinstance(value, dict | list) and value and rng.random() < 0.93:
        key, value = (
            rng.choice(list(value) if isinstance(value, dict) else range(len(value))),
            copy.copy(value),
        )
        value[key] = damaged(value[key], rng)
        return value
    return rng.choice(
        [None, 0, 1.5, True, "", "x", "[{", [], [None], [[]], ["x", 1], {}, {"0": 1}, {"type": []}]
    )


@pytest.mark.parametrize(
    "export", ["genai_events_otlp.json", "openai_mlflow.jsonl", "langchain_langsmith.jsonl"]
)
def test_a_damaged_export_never_gives_a_traceback(export, tries=60):
    rows = [
        json.loads(line)
        for line in gzip.decompress((PIPELINES / f"{export}.gz").read_bytes()).splitlines()[:8]
    ]
    rng = random.Random(0)
    for _ in range(tries):
        broken = rows
        for _ in range(6):
            broken = [damaged(row, rng) if rng.random() < 0.5 else row for row in broken]
        records = [
            Record(n, "export", row) for n, row in enumerate([*broken, rows[0]]) if isinstance(row, dict)
        ]
        assert all(r.problem or r in records or r.fields["question"] for r in trace_records(records))
