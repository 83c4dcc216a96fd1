"Model-written logs in many wordings, orders and tools, each with the reading that its author would expect."

import csv
import gzip
import io
import json
import warnings

import openpyxl
import pytest

from rag_circuits.core.errors import Failure, InputError
from rag_circuits.logs.read import read_log

Q, A = "How long is the warranty on the K2 kettle?", "It is covered for three years."
Q2, A2 = "Can the lid be replaced?", "Yes, spare lids are sold separately."
P = ["The K2 kettle has a three-year warranty.", "Spare lids are sold separately.", "Descale once a month."]
TABLE = "| Model | Years |\n|---|---|\n| K2 | 3 |"


def read(path, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return list(read_log(path, **options))


def summary(found):
    if isinstance(found, Failure):
        return {"error": found.error}
    return vars(found) | {
        "passages": [passage.text for passage in found.passages],
        "prompt": repr(found.prompt),
    }


def agrees(path, wanted):
    found = [summary(item) for item in read(path)]
    assert len(found) == len(wanted), found
    for got, want in zip(found, wanted, strict=True):
        if "error" in want:
            assert want["error"] in got.get("error", ""), got
            continue
        want = {"question": Q, "answer": A, "passages": P} | want
        assert want.pop("prompt", "") in got.get("prompt", ""), got
        assert {key: got.get(key) for key in want} == want, got


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def table(*rows, delimiter=","):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
    return text.getvalue()


# A pipeline is a list of steps, (kind, name, input, output, parent's place), for any tool to write.
def chat(system, user):
    return [{"role": "system", "content": system}, {"role": "user", "content": user}]


def search(passages=P, query=Q, parent=0):
    return ("retriever", "search", query, passages, parent)


def call(messages, reply, parent=0):
    return ("llm", "ChatModel", messages, reply, parent)


def answering(passages=P, question=Q, reply=A, parent=0):
    return call(chat("Help the customer, using:\n" + "\n".join(passages), question), reply, parent)


def asking(instruction, reply, about=P[0]):
    return call(chat(instruction, f"{about}\n\n{Q}"), reply)


def langsmith(steps):
    for n, (kind, name, given, made, parent) in enumerate(steps):
        if kind == "retriever":
            given, made = (
                {"query": given},
                {"documents": [{"page_content": text, "metadata": {}} for text in made]},
            )
        elif kind == "llm":
            given, made = (
                {"messages": given},
                {"choices": [{"message": {"role": "assistant", "content": made}}]},
            )
        else:
            given, made = {"question": given}, made and {"output": made}
        yield {
            "id": f"r{n}",
            "trace_id": "t",
            "name": name,
            "run_type": kind,
            "inputs": given,
            "outputs": made,
            "parent_run_id": None if parent is None else f"r{parent}",
            "start_time": f"2026-01-01T00:00:{n:02}",
        }


def mlflow(steps):
    spans = []
    for n, (kind, name, given, made, parent) in enumerate(steps):
        if kind == "retriever":
            given, made = {"query": given}, [{"page_content": text} for text in made]
        elif kind == "llm":
            given, made = (
                {"messages": given},
                {"choices": [{"message": {"role": "assistant", "content": made}}]},
            )
        else:
            given = {"question": given}
        values = {
            "spanType": kind.upper().replace("LLM", "CHAT_MODEL"),
            "spanInputs": given,
            "spanOutputs": made,
        }
        spans.append(
            {
                "trace_id": "t",
                "span_id": f"s{n}",
                "parent_span_id": None if parent is None else f"s{parent}",
                "name": name,
                "start_time_unix_nano": n + 1,
                "attributes": {f"mlflow.{k}": json.dumps(v) for k, v in values.items() if v},
            }
        )
    yield {"info": {"trace_id": "t"}, "data": {"spans": spans}}


def genai(steps):
    def parts(*messages):
        return json.dumps(
            [{"role": m["role"], "parts": [{"type": "text", "content": m["content"]}]} for m in messages]
        )

    spans = []
    for n, (kind, name, given, made, parent) in enumerate(steps):
        if kind == "retriever":
            documents = json.dumps([{"content": text} for text in made])
            values = {
                "operation.name": "retrieval",
                "retrieval.query.text": given,
                "retrieval.documents": documents,
            }
        else:
            given = given if kind == "llm" else [{"role": "user", "content": given}]
            values = {
                "operation.name": "chat" if kind == "llm" else "invoke_agent",
                "input.messages": parts(*given),
            }
            values |= {"output.messages": parts({"role": "assistant", "content": made})} if made else {}
        spans.append(
            {
                "traceId": "t",
                "spanId": f"s{n}",
                "parentSpanId": "" if parent is None else f"s{parent}",
                "name": name,
                "startTimeUnixNano": str(n + 1),
                "attributes": [
                    {"key": f"gen_ai.{k}", "value": {"stringValue": v}} for k, v in values.items()
                ],
            }
        )
    yield {"resourceSpans": [{"scopeSpans": [{"spans": spans[::-1]}]}]}


BOTH = "\n".join([*P, A])
AS_JSON = json.dumps({"answer": A, "sources": [1]})
PIPELINES = {
    "JSON graders before": (
        [search(), *[asking("Is this useful?", '{"keep": true}', p) for p in P], answering()],
        [{}],
    ),
    "fenced grader after": (
        [search(), answering(), asking("Check it.", '```json\n{"ok": 1}\n```', BOTH)],
        [{}],
    ),
    "prose judge after": (
        [search(), answering(), asking("Is the reply backed up?", "All of it is.", BOTH)],
        [{}],
    ),
    "German judge after": (
        [search(), answering(), asking("Stimmt die Antwort?", "Ja, sie ist belegt.", BOTH)],
        [{}],
    ),
    "score after": ([search(), answering(), asking("From 1 to 5?", "Score: 4/5", BOTH)], [{}]),
    "guard after": ([search(), answering(), call(chat("Is this safe to send?", A), "SAFE")], [{}]),
    "title after": ([search(), answering(), call(chat("Name this chat.", Q), "Kettle warranty")], [{}]),
    "follow-ups after": (
        [search(), answering(), asking("Suggest what to ask next.", "Is the lid covered?", BOTH)],
        [{}],
    ),
    "rewriter before": (
        [call(chat("Make a search.", Q), "K2 warranty"), search(query="K2 warranty"), answering()],
        [{}],
    ),
    "router before": ([call(chat("Pick a source.", Q), "manuals"), search(), answering()], [{}]),
    "preamble": ([call(chat("You can search.", Q), "One moment, I'll look."), search(), answering()], [{}]),
    "wrapper": (
        [search(), call([{"role": "user", "content": Q}], A), answering(parent=2)],
        [{"prompt": P[0]}],
    ),
    "reranker": ([search(P[1::-1]), search(parent=1), answering(P[1::-1])], [{"passages": P[1::-1]}]),
    "second search": (
        [search(P[2:]), asking("Relevant?", "no", P[2]), search(P[:1]), answering(P[:1])],
        [{"passages": P[:1]}],
    ),
    "two searches": ([search(P[:2]), search(P[1:], "K2 guarantee"), answering()], [{}]),
    "the answer is Yes": ([search(), answering(reply="Yes")], [{"answer": "Yes"}]),
    "Yes after graders": (
        [search(), asking("Grade its relevance.", "yes"), answering(reply="Yes")],
        [{"answer": "Yes"}],
    ),
    "3 before a judge": (
        [
            search(),
            answering(reply="3"),
            asking("Grade the answer.", "correct", "\n".join([*P, "Answer: 3"])),
        ],
        [{"answer": "3"}],
    ),
    "a JSON answer": ([search(), answering(reply=AS_JSON)], [{"answer": AS_JSON}]),
    "JSON of yes or no": (
        [search(), answering(reply='{"eligible": true}')],
        [{"answer": '{"eligible": true}'}],
    ),
    "a step named verified": (
        [
            search(),
            ("chain", "verified_answer", Q, None, 0),
            answering(parent=2),
            call(chat("Name it.", Q), "K2"),
        ],
        [{}],
    ),
    "a table": ([search([TABLE]), answering([TABLE])], [{"passages": [TABLE]}]),
}


@pytest.mark.parametrize("tool", [langsmith, mlflow, genai])
@pytest.mark.parametrize("name", PIPELINES)
def test_a_pipeline_reads_the_same_in_every_tool_with_or_without_its_output(tmp_path, name, tool):
    steps, wanted = PIPELINES[name]
    for output in (wanted[0].get("answer", A), None):
        (path := tmp_path / "t.jsonl").write_text(lines(*tool([("chain", "app", Q, output, None), *steps])))
        agrees(path, wanted)


@pytest.mark.parametrize("tool", [langsmith, mlflow, genai])
@pytest.mark.parametrize("output", [None, A2])
def test_two_questions_in_one_trace_are_two_records(tmp_path, tool, output):
    steps = [search(P[:1]), answering(P[:1]), search(P[1:], Q2), answering(P[1:], Q2, A2)]
    (path := tmp_path / "t.jsonl").write_text(
        lines(*tool([("chain", "app", "session", output, None), *steps]))
    )
    agrees(path, [{"passages": P[:1]}, {"question": Q2, "answer": A2, "passages": P[1:]}])


@pytest.mark.parametrize(
    "reply",
    [
        [{"type": "thinking", "thinking": "The first note has it."}, {"type": "text", "text": A}],
        [
            {"type": "text", "text": A[:6]},
            {"type": "text", "text": A[6:], "citations": [{"cited_text": P[0]}]},
        ],
        [{"type": "redacted_thinking", "data": "x"}, A],
    ],
)
def test_content_blocks_of_a_reply(tmp_path, reply):
    steps = [("chain", "app", Q, None, None), search(), answering(reply=reply)]
    (path := tmp_path / "t.jsonl").write_text(lines(*langsmith(steps)))
    agrees(path, [{}])


J, GOLD, ONE = json.dumps(P), {"gold": "3 years"}, {"passages": P[:1]}
PLAIN = {"question": Q, "contexts": P, "answer": A}
DOCS = [{"page_content": text, "metadata": {"source": "faq"}, "type": "Document"} for text in P]
HAYSTACK = {
    "data": A,
    "query": Q,
    "documents": [{"id": "d", "content": text, "meta": {}} for text in P],
    "meta": {},
}
CASE = {
    "input": Q,
    "actualOutput": A,
    "expectedOutput": "3 years",
    "retrievalContext": P,
    "context": ["Ideal."],
}
LOGS = {
    "people.csv": (
        table(
            ["User Question", "Retrieved Chunks", "Chatbot Response", "Expected Answer"], [Q, J, A, "3 years"]
        ),
        [GOLD],
    ),
    "llm.csv": (
        table(["Query", "Retrieved Documents", "LLM Output", "Ground Truth Answer"], [Q, J, A, "3 years"]),
        [GOLD],
    ),
    "generated.csv": (
        table(["question", "context", "answer", "generated_answer"], [Q, J, "3 years", A]),
        [GOLD],
    ),
    "reply.csv": (table(["Question", "Passages", "AI Reply", "Ideal Answer"], [Q, J, A, "3 years"]), [GOLD]),
    "rag.csv": (table(["Question", "Context", "RAG Answer", "Human Answer"], [Q, J, A, "3 years"]), [{}]),
    "numbered.csv": (
        table(["Question", "Chunk 1", "Chunk 2", "Chunk 3", "Chunk 4", "Response"], [Q, *P, "", A]),
        [{}],
    ),
    "zero.csv": (table(["question", "context_0", "context_1", "context_2", "answer"], [Q, *P, A]), [{}]),
    "same.csv": (table(["question", "context", "context", "context", "answer"], [Q, *P, A]), [{}]),
    "scores.csv": (
        table(["question", "doc1", "doc1_score", "doc2", "doc2_score", "answer"], [Q, P[0], 1, P[1], 0, A]),
        [{"passages": P[:2]}],
    ),
    "two_models.csv": (
        table(["question", "context", "answer_a", "answer_b"], [Q, J, A, A2]),
        [{"error": "--columns"}],
    ),
    "lengths.csv": (
        table(
            ["question", "context", "answer_length", "response_time", "output_tokens"], [Q, J, 7, "1.2s", 9]
        ),
        [{"answer": None}],
    ),
    "about.jsonl": (
        lines(
            {
                "question": Q,
                "contexts": P,
                "answer_type": "span",
                "response_id": "r1",
                "answerable": True,
                "response_format": "text",
            }
        ),
        [{"answer": None}],
    ),
    "metrics.csv": (
        table(
            [
                "user_input",
                "retrieved_contexts",
                "response",
                "reference",
                "context_recall",
                "answer_relevancy",
            ],
            [Q, str(P), A, "3 years", 1, 0.9],
        ),
        [GOLD],
    ),
    "ragas_old.jsonl": (
        lines(PLAIN | {"ground_truths": ["3 years"], "reference_contexts": ["Ideal."]}),
        [GOLD],
    ),
    "ragas_columns.json": (
        json.dumps({"question": [Q, Q2], "contexts": [P, P], "answer": [A, A2]}),
        [{}, {"question": Q2, "answer": A2}],
    ),
    "deepeval.csv": (
        table(
            ["input", "actual_output", "expected_output", "retrieval_context", "context"],
            [Q, A, "3 years", "|".join(P), "Ideal.|Other."],
        ),
        [GOLD],
    ),
    "deepeval.jsonl": (
        lines({"input": Q, "actual_output": A, "retrieval_context": "|".join(P), "context": None}),
        [{}],
    ),
    "deepeval_table.csv": (
        table(["input", "actual_output", "retrieval_context"], [Q, A, TABLE]),
        [{"passages": [TABLE]}],
    ),
    "deepeval_run.json": (
        json.dumps(
            {
                "testFile": "t.py",
                "testCases": [CASE],
                "conversationalTestCases": [],
                "metricsScores": [{"metric": "F", "scores": [1]}],
            }
        ),
        [GOLD],
    ),
    "retrieval_qa.jsonl": (lines({"query": Q, "result": A, "source_documents": DOCS}), [{}]),
    "qa_eval.jsonl": (
        lines({"result": A, "answer": "3 years", "query": Q, "source_documents": DOCS}),
        [GOLD],
    ),
    "retrieval_chain.jsonl": (
        lines({"input": Q, "chat_history": [["Hi", "Hello"]], "context": DOCS, "answer": A}),
        [{}],
    ),
    "document_repr.csv": (
        table(
            ["input", "context", "answer"],
            [Q, "[" + ", ".join(f"Document(metadata={{'n': 1}}, page_content={p!r})" for p in P) + "]", A],
        ),
        [{}],
    ),
    "result_is_a_mark.csv": (
        table(["question", "context", "answer", "result"], [Q, J, A, "PASS"]),
        [{"gold": None}],
    ),
    "haystack.json": (json.dumps({"answer_builder": {"answers": [HAYSTACK]}}), [{}]),
    "haystack_wrapped.jsonl": (
        lines({"type": "haystack.dataclasses.answer.GeneratedAnswer", "init_parameters": HAYSTACK}),
        [{}],
    ),
    "llamaindex.jsonl": (
        lines({"query": Q, "response": A, "source_nodes": [{"node": {"text": p}, "score": 1} for p in P]}),
        [{}],
    ),
    "yes.csv": (
        table(["question", "context", "answer"], [Q, J, "Yes"], [Q, J, "None"], [Q, J, "007"]),
        [{"answer": a} for a in ("Yes", "None", "007")],
    ),
    "json_answer.csv": (
        table(["question", "context", "answer"], [Q, J, AS_JSON], [Q, J, "[1]"]),
        [{"answer": AS_JSON}, {"answer": "[1]"}],
    ),
    "bar.csv": (
        table(["question", "context", "answer"], [Q, "Home | Help | Warranty", A], [Q, TABLE, A]),
        [{"passages": ["Home | Help | Warranty"]}, {"passages": [TABLE]}],
    ),
    "ids.jsonl": (
        lines(*[PLAIN | {"id": i} for i in (0, "007", "007", "a/b")]),
        [{"id": i} for i in ("0", "007", "007#2", "a/b")],
    ),
    "cited.csv": (
        table(["question", "context", "answer"], [Q, "[1] Smith (2020) [ed.]", A]),
        [{"passages": ["[1] Smith (2020) [ed.]"]}],
    ),
    "label.jsonl": (lines(PLAIN | {"prompt": "support-v3"}), [{"prompt": "None", "system": None}]),
    "inches.csv": (
        f'question,context,answer\n{Q},A 12" lid.,{A}\n{Q},A 9" base.,{A}\n',
        [{"passages": ['A 12" lid.']}, {"passages": ['A 9" base.']}],
    ),
    "open.csv": (
        f'question,context,answer\n{Q},"Open,{A}\n{Q},{P[0]},{A}\n{Q},"a, b",{A}\n',
        [{"error": "quot"}, ONE, {"passages": ["a, b"]}],
    ),
    "said.tsv": (
        f'question\tcontext\tanswer\n{Q}\t"Boil" it.\t{A}\n{Q}\t"Never\t{A}\n{Q}\t{P[0]}\t{A}\n',
        [{"passages": ['"Boil" it.']}, {"passages": ['"Never']}, ONE],
    ),
    "multiline.tsv": (
        table(["question", "context", "answer"], [Q, 'One "x"\nTwo\tThree', A], delimiter="\t"),
        [{"passages": ['One "x"\nTwo\tThree']}],
    ),
    "excel.csv": (
        "\ufeffsep=;\r\n" + table(["Question", "Context", "Answer"], [Q, P[0], A], delimiter=";"),
        [ONE],
    ),
    "utf16.txt": (
        table(["Question", "Context", "Answer"], [Q, P[0], A], delimiter="\t").encode("utf-16"),
        [ONE],
    ),
    "cut.jsonl": (lines(PLAIN, PLAIN)[:-30], [{}, {"error": "JSON"}]),
    "cut.json": (json.dumps([PLAIN] * 3, indent=1)[:-60], [{}, {}, {"error": "JSON"}]),
    "cut.csv": (table(["question", "answer", "context"], [Q, A, J], [Q, A, J])[:-30], [{}, {"error": ""}]),
    "cut.jsonl.gz": (gzip.compress(lines(PLAIN, PLAIN).encode())[:-8], [{}, {}, {"error": "cut"}]),
    "bad_byte.jsonl": (
        lines(PLAIN).encode() * 500 + b'{"question": "caf\xe9"}\n' + lines(PLAIN).encode() * 500,
        [{}] * 500 + [{"error": "--encoding"}],
    ),
    "bad_byte.csv": (
        b"question,context,answer\n"
        + b"".join(table([q, P[0], A]).encode("cp1252") for q in (Q, "caf\xe9?", Q)),
        [ONE, {"error": "--encoding"}],
    ),
}


@pytest.mark.parametrize("name", LOGS)
def test_a_log_reads_as_its_author_meant(tmp_path, name):
    content, wanted = LOGS[name]
    (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    agrees(path, wanted)


@pytest.mark.parametrize(
    ("columns", "wanted"),
    [
        ({"What the user said": Q, "What the bot said": A}, {}),
        ({"Expected Result": "3 years", "Actual Result": A}, GOLD),
        ({"Answer": "3 years", "Answer (GPT-4)": A}, {"error": "could be the answer"}),
        (
            {"Answer": "three", "Expected Answer": "3 years", "Bot Answer": A},
            {"error": "could be the answer"},
        ),
        ({"answer": A, "prediction": 0.93}, {"error": "could be the answer"}),
        ({"answer": 0.5, "prediction": 0.93}, {"answer": "0.93", "gold": "0.5"}),
        ({"answer": A, "answer_model": "gpt-4", "generated_by": "bot", "assistant": "helpdesk"}, {}),
        (
            {"max_output": 512, "response_time_s": 2.5, "answer_words": 12, "output_size": 44},
            {"answer": None},
        ),
        ({"generated_on": "2026-01-01", "answer_source": "faq", "response_lang": "en"}, {"answer": None}),
    ],
)
def test_columns_that_only_look_like_the_answer(tmp_path, columns, wanted):
    (path := tmp_path / "log.csv").write_text(
        table(["Question", "Context", *columns], [Q, J, *columns.values()])
    )
    agrees(path, [wanted])


def test_a_quoted_cell_of_a_tsv_is_not_split_into_rows_silently(tmp_path):
    rows = ["question", "context", "answer"], [Q, "a\tb\n1\t2\t3\nx\ty", A]
    (path := tmp_path / "log.tsv").write_text(table(*rows, delimiter="\t"))
    with pytest.warns(UserWarning, match="Lines 2 to 4 were read as separate rows"):
        assert "Lines 2 to 4" in next(read_log(path)).notes[0]


ROWS = [PLAIN | {"contexts": text} for text in ("a\nb", "a\ncaf\xe9\nb", "c")]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(ROWS, ensure_ascii=False, indent=1),
        table(PLAIN, *map(dict.values, ROWS)),
    ],
    ids=["indented array", "cell of several lines"],
)
def test_a_bad_byte_ends_the_reading_and_garbles_nothing(tmp_path, text):
    (path := tmp_path / "log").write_bytes(text.encode("cp1252"))
    agrees(path, [{"passages": ["a\nb"]}, {"error": "--encoding"}])


def test_reading_stops_in_a_file_that_is_in_another_encoding(tmp_path):
    (path := tmp_path / "log").write_bytes(("question,context\nQ,P\n" + "Кто?,P\n" * 50).encode("cp1251"))
    good, bad = read(path)
    assert good.question == "Q" and "The rest of the file was not read" in bad.error


def test_a_gzip_of_empty_objects_is_refused(tmp_path):
    (path := tmp_path / "log.gz").write_bytes(gzip.compress(b'{"x": [' + b"{}," * 3_000_000 + b"{}]}"))
    with pytest.raises(InputError, match="unpacks to over"):
        read_log(path)


def test_a_workbook_with_a_title_a_gap_and_a_number(tmp_path):
    book = openpyxl.Workbook()
    for row in (
        ["Review, March"],
        [],
        ["Question", "Context 1", "Context 2", "Bot Answer"],
        [Q, *P[:2], 3],
        [],
        [Q, P[0], None, A],
    ):
        book.active.append(row)
    book.save(path := tmp_path / "review.xlsx")
    agrees(path, [{"answer": "3", "passages": P[:2]}, ONE])


def test_a_folder_of_records_and_a_broken_file(tmp_path):
    for name, text in {
        "a.json": json.dumps(PLAIN, indent=2),
        "b.json": "{",
        "c.jsonl": lines(PLAIN),
        ".DS_Store": "x",
    }.items():
        (tmp_path / name).write_text(text)
    agrees(tmp_path, [{}, {"error": "b.json"}, {}])


def test_a_folder_with_one_span_in_each_file(tmp_path):
    for n, run in enumerate(langsmith([("chain", "app", Q, A, None), search(), answering()])):
        (tmp_path / f"{n}.json").write_text(json.dumps(run))
    agrees(tmp_path, [{}])


def test_a_folder_of_logs_and_trace_exports(tmp_path):
    export = lines(*mlflow([("chain", "app", Q, A, None), search(), answering()]))
    for name, text in {
        "a.jsonl": lines(PLAIN) * 6,
        "b.jsonl": export,
        "c.csv": table(PLAIN, [Q, J, A]),
    }.items():
        (tmp_path / name).write_text(text)
    agrees(tmp_path, [{}] * 6 + [{"prompt": P[0]}, {}])
    assert [e.metadata["file"] for e in read(tmp_path)[5:]] == ["a.jsonl", "b.jsonl", "c.csv"]


@pytest.mark.parametrize("output", [A, None])
@pytest.mark.parametrize("query", [Q, "K2 warranty"])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([call(chat("Sum this up.", P[0]), "It runs for a while.")], []),
        ([call(chat("Any use?", text), f"Note {n} might be.") for n, text in enumerate(P)], []),
        ([], [call(chat("Is the claim backed up?", BOTH), "All of it is.")]),
        ([], [call(chat("Find the K2 warranty terms that back this.", BOTH), "The first note does.")]),
        ([], [call(chat("Describe the tone.", A), "Friendly and short.")]),
    ],
)
def test_a_helper_that_is_not_told_the_question_is_no_second_answer(tmp_path, output, query, before, after):
    steps = [("chain", "app", Q, output, None), search(query=query), *before, answering(), *after]
    (path := tmp_path / "t.jsonl").write_text(lines(*langsmith(steps)))
    agrees(path, [{}])


def test_a_check_that_searches_after_the_shown_answer_is_no_record(tmp_path):
    check = call(chat(f"Verify the claim. {P[2]}", Q2), "Nothing speaks against it.")
    steps = [("chain", "app", Q, A, None), search(P[:2]), answering(P[:2]), search(P[2:], Q2), check]
    (path := tmp_path / "t.jsonl").write_text(lines(*langsmith(steps)))
    agrees(path, [{"passages": P[:2]}])


def test_a_gzipped_table_on_standard_input(monkeypatch):
    data = gzip.compress(table(["question", "context", "answer"], [Q, J, A]).encode())
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(data))))
    agrees("-", [{}])
