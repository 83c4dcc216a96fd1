"""Missing answers, placeholder gold answers, formatted cells, evaluators' layouts and joined tables."""

import json
from datetime import datetime, time, timedelta

import openpyxl
import pytest
from invented_traces import ALL, ANSWER, CALL, NOTES, Q2, A, Q, chat, core, find, llm, said, step, trace

from rag_circuits.core.errors import Failure
from rag_circuits.core.example import Turn
from rag_circuits.logs.fields import as_example, as_record
from rag_circuits.logs.messages import as_messages, response_message
from rag_circuits.logs.read import read_log

ASKED = {"query": Q, "passages": ALL}


def answers(*records, **options):
    return [example.answer for example in read_log((ASKED | fields for fields in records), **options)]


@pytest.fixture
def read_csv(tmp_path):
    def read(*lines, **options):
        (tmp_path / "log.csv").write_text("\n".join(lines))
        return list(read_log(tmp_path / "log.csv", **options))

    return read


# Missing answers

REPLIED = {"messages": [["user", Q], ["assistant", A]]}


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        ([{}, {}], [None, None]),
        ([{"answer": None}, {"answer": " \n"}, {"answer": float("nan")}], ["", "", ""]),
        ([{}, {}, {"response": A}, {}], ["", "", A, ""]),
        ([{}, {"Bot Reply": None}], ["", ""]),
        ([{"messages": [["user", Q]]}, REPLIED], ["", A]),
        ([{"answer": "gold", "result": A}, {"answer": "gold"}], [A, ""]),
        ([{"answer": 0}], ["0"]),
    ],
)
def test_only_a_log_with_no_answer_field_asks_the_model(records, expected):
    assert answers(*records) == expected
    examples = list(read_log(ASKED | fields for fields in records))
    assert list(read_log(map(as_record, examples))) == examples


def test_a_named_answer_may_be_absent_from_some_records_but_not_from_all():
    assert answers({}, {"out": {"text": A}}, {"out": None}, columns="answer=out.text") == ["", A, ""]
    assert answers({"answer": A}, {"answer": None}, columns="answer=") == [None, None]
    [failure] = read_log([ASKED], columns="answer=typo")
    assert "there is no 'typo'" in failure.error


def test_an_answer_in_a_refused_record_still_counts():
    blank, refused = read_log([ASKED, ASKED | {"answer_gpt4": A}])
    assert blank.answer == "" and isinstance(refused, Failure)


def test_an_empty_column_is_blank_answers(read_csv):
    assert [example.answer for example in read_csv("question,context,answer", "Q,P,", "R,P,")] == ["", ""]


def test_a_stream_is_held_only_until_its_first_answer():
    records = iter([ASKED, ASKED | {"answer": A}, ASKED])
    assert next(read_log(records)).answer == "" and list(records) == [ASKED]


def test_an_argument_of_none_asks_the_model():
    example = as_example({"question": Q, "passages": ALL, "answer": None}, "1")
    assert example.answer is None and "answer" not in as_record(example)


PROMPT = f"{NOTES}\nQuestion: {Q}"


@pytest.mark.parametrize(
    "steps",
    [
        [llm(PROMPT, None)],
        [llm(PROMPT, said(""))],
        [llm(PROMPT, "I should look at the notes.</think>")],
        [step("llm", {"prompt": PROMPT}, {"choices": [{"message": {"role": "assistant", "content": None}}]})],
        [llm(f"{NOTES}\n{Q}", "yes"), llm(PROMPT, None)],
        [llm(PROMPT, "A first draft."), llm(f"Improve: A first draft.\n{PROMPT}", None)],
        [llm(PROMPT, None, error="rate limit")],
    ],
)
def test_a_model_call_that_returned_nothing_is_a_blank_answer(steps):
    assert core(read_log([trace(find(Q), *steps, asked=Q)])) == [(Q, ALL, "")]


def test_a_blank_turn_is_kept_beside_an_answered_one():
    run = trace(find(Q), ANSWER, find(Q2, ALL[:1]), llm(chat(ALL[0], Q2), None))
    assert core(read_log([run])) == [(Q, ALL, A), (Q2, ALL[:1], "")]


@pytest.mark.parametrize(("output", "shown"), [(None, A), ({"my_envelope": A}, None)])
def test_a_reply_that_was_not_recorded_is_not_a_blank_answer(output, shown):
    [failure] = read_log([trace(find(Q), step("llm", {"prompt": PROMPT}, output), asked=Q, shown=shown)])
    assert failure.incomplete


# Messages


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        (f"The notes say so.\n</think>\n\n{A}", A),
        (f"<think>The notes say so.</think>{A}", A),
        ("Write <think> and </think> round it.", "Write <think> and </think> round it."),
    ],
)
def test_reasoning_is_no_part_of_a_reply(reply, answer):
    assert response_message(reply).answer == answer


@pytest.mark.parametrize(
    "definition",
    [
        {"type": "function", "function": {"name": "search"}},
        {"name": "search", "description": "Looks.", "input_schema": {}},
        json.dumps({"toolSpec": {"name": "search"}}),
    ],
)
def test_a_tools_definition_is_not_its_result(definition):
    messages = [
        said("", tool_calls=[CALL]),
        {"role": "search", "content": "P"},
        {"role": "tool", "content": {"name": "pump", "parameters": "5 bar"}, "tool_call_id": "c"},
        {"role": "tool", "content": definition},
    ]
    assert as_messages(messages)[1:] == (("tool", "P"), ("tool", '{"name": "pump", "parameters": "5 bar"}'))


@pytest.mark.parametrize("kind", ["TOOL", "SPAN"])
def test_a_langgraph_agent_in_langfuse(kind):
    asked = {"type": "human", "content": Q}
    called = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    result = {"role": "tool", "content": NOTES, "tool_call_id": "c"}
    definition = {"role": "tool", "content": {"type": "function", "function": CALL}}
    steps = [
        ("CHAIN", "LangGraph", None, {"messages": [asked]}, {"messages": [asked, called, result, said(A)]}),
        ("AGENT", "agent", 1, {"messages": [asked]}, {"messages": [called]}),
        ("GENERATION", "ChatOpenAI", 2, [asked, definition], called),
        ("CHAIN", "tools", 1, {"messages": [asked, called]}, {"messages": [result]}),
        (kind, "search", 4, "{'query': 'river'}", {"type": "tool", "content": NOTES, "artifact": None}),
        ("AGENT", "agent", 1, {"messages": [asked, called, result]}, {"messages": [said(A)]}),
        ("GENERATION", "ChatOpenAI", 6, [asked, called, result, definition], said(A)),
    ]
    keys = ("type", "name", "parentObservationId", "input", "output")
    observations = [
        {"id": number, "traceId": "t", "startTime": f"2026-03-02T09:00:0{number}Z"}
        | dict(zip(keys, values, strict=True))
        for number, values in enumerate(steps, 1)
    ]
    [example] = read_log(observations)
    assert core([example]) == [(Q, ALL, A)]
    assert [role for role, _ in example.prompt.messages] == ["user", "assistant", "tool"]
    assert example.metadata["trace_start"] == "2026-03-02T09:00:01.000+00:00"


# Gold answers and cells


@pytest.mark.parametrize(
    "gold", ["N/A", " n/a ", "#N/A", "n.a.", "-", "--", "—", "?", "...", "TBD", "nan", "<NA>"]
)
def test_a_placeholder_is_no_gold_answer(gold):
    alone, listed = read_log([ASKED | {"gold": gold}, ASKED | {"gold": [gold, "Dessel"]}])
    assert (alone.gold, alone.golds, listed.gold) == (None, (), "Dessel") and "placeholder" in alone.notes[0]


@pytest.mark.parametrize(
    "gold", ["None", "NA", "Na", "No", "0", "-5", "null", "Unknown", "N/A means no data"]
)
def test_a_short_gold_answer_is_real(gold):
    [example] = read_log([{"question": Q, "passages": ["It returns null."], "gold": gold}])
    assert example.gold == gold


MARCH = datetime(2024, 3, 1)
CELLS = [
    (MARCH, "mmm-yy", "Mar-24"),
    (MARCH, "dd.mm.yyyy", "01.03.2024"),
    (MARCH, r"dd\.mm\.yyyy", "01.03.2024"),
    (MARCH, "mmmm d, yyyy", "March 1, 2024"),
    (MARCH, "[$-409]d-mmm;@", "1-Mar"),
    (MARCH, "dd/mm/yyyy", "01/03/2024"),
    (MARCH, "mm-dd-yy", "2024-03-01"),
    (MARCH, "YYYY-MM-DD HH:MM:SS", "2024-03-01"),
    (time(6, 30), "h:mm AM/PM", "6:30 AM"),
    (timedelta(hours=30), "[h]:mm", "30:00"),
    (1234.5, '"$"#,##0.00', "$1,234.50"),
    (1234.5, "#,##0.00 €", "1,234.50 €"),
    (0.5, "# ?/?", "1/2"),
    (7, "000", "007"),
    (2.5, "0", "3"),
    (14, '0 "days"', "14 days"),
    (1234567890123, "General", "1234567890123"),
    (5, ";;;", "5"),
    (1e300, "0.00", "1e+300"),
]


def test_a_cell_is_read_as_it_is_shown(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["question", "context", "answer"])
    for row, (value, form, _) in enumerate(CELLS, 2):
        book.active.append(["Q", "P", value])
        book.active.cell(row, 3).number_format = form
    book.save(tmp_path / "log.xlsx")
    assert [example.answer for example in read_log(tmp_path / "log.xlsx")] == [shown for *_, shown in CELLS]


# Evaluators


def asking(question):
    return {"prompt": {"content": [{"text": question}]}, "referenceResponses": [{"content": [{"text": "G"}]}]}


def test_the_results_of_a_bedrock_job():
    result = {"content": {"text": "P"}, "metadata": {"x-amz-bedrock-kb-source-uri": "s3://a"}}
    output = {"modelIdentifier": "m", "retrievedPassages": {"retrievalResults": [result]}}
    scores = [{"metricName": "Builtin.Correctness", "result": 1}]
    turns = [
        asking("Hi?"),
        {"inputRecord": asking(Q), "output": output | {"text": A}, "results": scores},
        {"inputRecord": asking(Q2), "output": output, "results": scores},
    ]
    first, second = read_log([{"conversationTurns": turns}])
    assert core([first, second]) == [(Q, ["P"], A), (Q2, ["P"], "")]
    assert (first.gold, first.passages[0].source) == ("G", "s3://a")
    assert first.metadata == {"model": "m", "results": scores}
    assert second.history[2:] == (Turn("user", Q), Turn("assistant", A))


@pytest.mark.parametrize("turns", [[], [5], [{}], [{"output": 5, "prompt": 5}], [asking(Q)], "text"])
def test_a_damaged_bedrock_record_is_a_failure(turns):
    [failure] = read_log([{"conversationTurns": turns}])
    assert "row 1" in failure.error


def test_azure_reads_what_the_application_returned():
    row = {"inputs.query": Q, "inputs.context": "old", "inputs.response": "old", "inputs.truth": "G"}
    row |= {"outputs.context": "P", "outputs.qa.gpt_similarity": 4, "outputs.qa.f1_result": "pass"}
    log = {"rows": [row | {"outputs.response": A}, row | {"outputs.response": None}], "metrics": {}}
    examples = list(read_log([log]))
    assert core(examples) == [(Q, ["P"], A), (Q, ["P"], "")] and examples[0].gold == "G"
    assert examples[0].metadata["outputs.qa.gpt_similarity"] == 4
    named = read_log([log], columns="question=inputs.query,answer=inputs.response")
    assert core(named) == [(Q, ["P"], "old")] * 2


def test_azures_rows_as_a_table_and_its_conversations(read_csv):
    assert core(read_csv("inputs.question,inputs.context,outputs.answer", "Q,P,A")) == [("Q", ["P"], "A")]
    messages = [{"role": "user", "content": Q}, said(A, context="P"), {"role": "user", "content": Q2}]
    conversation = {"messages": [*messages, said(None)], "context": "shared"}
    examples = read_log([{"rows": [{"inputs.conversation": conversation}]}])
    assert core(examples) == [(Q, ["P"], A), (Q2, ["shared"], "")]


# One row for each passage

JOINED = [("Q", ["P1", "P2"], "A"), ("R", ["P3"], "B")]


@pytest.mark.parametrize(
    "lines",
    [
        ["question,chunk_text,answer", "Q,P1,A", "Q,P2,A", "R,P3,B"],
        ["id,question,passage,answer", "1,Q,P1,A", ",,P2,", "2,R,P3,B"],
        ["id,question,passage,answer", "1,Q,P1,", "1,,P2,A", "2,R,P3,B"],
        ["question,run,passage,answer", "Q,,P1,A", "Q,1,P2,", "R,1,P3,B"],
        ["query,rank,context,response", "Q,2,P2,A", "R,1,P3,B", "Q,1,P1,A"],
        ["query,chunk_id,text,bm25,Bot Answer", "Q,a,P1,9,A", "Q,b,P2,8,", "R,a,P3,9,B"],
    ],
)
def test_the_rows_of_one_answer_are_joined(read_csv, lines):
    assert core(read_csv(*lines)) == JOINED


def test_a_named_passage_column_is_joined_too(read_csv):
    lines = ["q,rank,hit,a", "Q,1,P1,A", "Q,2,P2,", "R,1,P3,B"]
    assert core(read_csv(*lines, columns="question=q,passages=hit,answer=a")) == JOINED


@pytest.mark.parametrize(
    ("lines", "second"),
    [
        (["query,query_run,passage,answer", "Q,1,P1,A", "Q,2,P2,"], ("Q", ["P2"], "")),
        (["query,passage,answer", "Q,P1,A", "Q,P2,B"], ("Q", ["P2"], "B")),
        (["query,rank,passage,answer", "Q,1,P1,A", "Q,1,P2,A"], ("Q", ["P2"], "A")),
        (["query,context,answer", "Q,P1,A", "Q,P2,A"], ("Q", ["P2"], "A")),
        (["query,passage,answer", "Q,P1,A", "R,,B"], ("R", [], "B")),
        (["query,model,passage,answer", "Q,m,P1,A", "Q,,P2,B"], ("Q", ["P2"], "B")),
    ],
)
def test_rows_of_different_answers_stay_apart(read_csv, lines, second):
    assert core(read_csv(*lines)) == [("Q", ["P1"], "A"), second]


def test_a_joined_record_keeps_every_column(read_csv):
    [example] = read_csv("query,team,doc_id,bm25,passage,answer", "Q,red,a.md,9,P1,A", "Q,,b.md,8,P2,")
    assert example.metadata == {"team": "red"}
    assert [(p.source, p.metadata) for p in example.passages] == [
        ("a.md", {"bm25": "9"}),
        ("b.md", {"bm25": "8"}),
    ]
