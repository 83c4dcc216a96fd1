"""Other tools' layouts, tables, and logs that are easy to misread."""

import csv
import gzip
import io
import json
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rag_circuits.core.errors import Failure, InputError
from rag_circuits.core.example import Turn
from rag_circuits.logs import files
from rag_circuits.logs.fields import as_record
from rag_circuits.logs.read import read_log

DATA = Path(__file__).parents[1] / "data"
PLAIN = list(read_log(DATA / "logs/plain.jsonl"))
SHEET = (DATA / "logs/ragas.csv").read_text(encoding="utf-8")
TABLE = pd.read_json(DATA / "logs/ragas.jsonl", lines=True, dtype=False)


def core(examples, gold=True):
    return [(e.question, [p.text for p in e.passages], e.answer, gold and e.gold) for e in examples]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("logs") / "log"

    def read(content, **options):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_log(path, **options))

    return read


def written(rows, **options):
    csv.writer(text := io.StringIO(), **options).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("file", sorted((DATA / "logs").glob("*.[cj]s*")), ids=lambda file: file.name)
def test_every_layout_reads_as_the_plain_one(file):
    gold = file.name != "langchain.jsonl"
    assert core(read_log(file), gold) == core(PLAIN, gold)


ROWS = list(csv.reader(io.StringIO(SHEET)))
FORMS = {
    **{f"separator {s!r}": written(ROWS, delimiter=s) for s in ";\t|"},
    **{name: SHEET.encode(name) for name in ("utf-8-sig", "utf-16")},
    "header case": written([[" User Input", "RETRIEVED_CONTEXTS", "Response ", "Reference"], *ROWS[1:]]),
    "title": written([["Question log, March"], ["Answer"], [], *ROWS]),
    "sep line": "sep=;\n" + written(ROWS, delimiter=";"),
    "empty rows": written([ROWS[0], [], ROWS[1], [""] * 4, *ROWS[2:], []]),
    "a separator too many": written([[*row, ""] for row in ROWS]),
    "joined files": written([*ROWS[:2], ROWS[0], *ROWS[2:]]),
    "gzip": gzip.compress(SHEET.encode()),
    **{f"pandas {way}": TABLE.to_json(orient=way) for way in ("columns", "split", "records")},
    "columns of lists": json.dumps(TABLE.to_dict("list")),
}


@pytest.mark.parametrize("form", FORMS)
def test_other_forms_read_as_the_clean_file(read, form):
    assert read(FORMS[form]) == PLAIN


@pytest.mark.parametrize(
    ("encoding", "question"),
    [("cp1252", "Café?"), ("latin-1", "Café?"), ("cp1251", "Кто?"), ("gbk", "北辰?"), ("utf-16-le", "Q")],
)
def test_another_encoding_is_read_only_by_name(read, encoding, question):
    content = f"question,context\n{question},P".encode(encoding)
    assert read(content, encoding=encoding)[0].question == question
    with pytest.raises(InputError, match="--encoding"):
        read(content)


@pytest.mark.parametrize("encoding", ["klingon", "hex"])
def test_an_unknown_encoding_is_named(read, encoding):
    with pytest.raises(InputError, match=f"unknown encoding '{encoding}'"):
        read(SHEET, encoding=encoding)


def test_a_dataframe_keeps_its_index_and_its_other_fields():
    table = TABLE.assign(day=pd.Timestamp("2025-01-02"), score=[np.nan, 1, 2], id=["a", "b", "c"]).set_index(
        "id"
    )
    table["retrieved_contexts"] = table["retrieved_contexts"].map(np.array)
    first, *_ = found = list(read_log(table))
    assert core(found) == core(PLAIN) and first.id == "a"
    assert first.metadata == {"day": "2025-01-02 00:00:00", "score": None}


def test_columns_name_other_fields_and_settle_an_ambiguity(read):
    record = json.dumps(
        {"in": {"q": "Who?"}, "Hits": ["P"], "answer": "Ann", "response": "Bo", "team": "red"}
    )
    [found] = read(record, columns="question=in.q,passages=hits,answer=response,gold=answer")
    assert core([found]) == [("Who?", ["P"], "Bo", "Ann")] and found.metadata["team"] == "red"
    assert "there is no 'q'; keys found: 'in'" in read(record, columns={"question": "q"})[0].error
    assert read("Frage;Treffer\nWer?;P", columns="question=frage,passages=treffer")[0].question == "Wer?"


def test_a_list_that_numpy_shortened_is_refused_and_code_is_never_run(read):
    cells = [str(np.array(["p"] * 2000)), "['a', __import__('os').abort()]", "[1] Not a list."]
    short, code, plain = read(written([["question", "contexts"], *(["Q", cell] for cell in cells)]))
    assert "line 2" in short.error and "NumPy shortened" in short.error
    assert code.passages[1].text == "__import__('os').abort()" and plain.passages[0].text == cells[2]


BITS = [
    "None",
    "NA",
    "nan",
    "007",
    "2.50",
    "=1+1",
    "a,b;c\td|e",
    "'",
    '"',
    "\\",
    "\n",
    "\r\n",
    " ",
    "[x]",
    "{",
    "...",
]
TEXT = st.lists(st.sampled_from([*BITS, "北辰🎉", "é\u2028", "' '", "<b>"]), min_size=1, max_size=4).map(
    "".join
)
FILLED = TEXT.filter(str.strip)
RECORD = st.fixed_dictionaries({"question": FILLED, "contexts": st.lists(TEXT, max_size=3), "answer": FILLED})
WRITERS = {
    "jsonl": lambda t: t.to_json(orient="records", lines=True, force_ascii=False),
    "json": lambda t: t.to_json(orient="records", indent=1),
    "parquet": lambda t: t.to_parquet(),
    "csv, Python lists": lambda t: t.to_csv(),
    "csv, NumPy arrays": lambda t: t.assign(contexts=t["contexts"].map(lambda c: str(np.array(c)))).to_csv(),
    "tsv, JSON lists": lambda t: (
        t.assign(contexts=t["contexts"].map(json.dumps)).to_csv(sep="\t").encode("utf-16")
    ),
}


@pytest.mark.parametrize("form", [*WRITERS, "DataFrame"])
@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(RECORD, min_size=1, max_size=3))
def test_awkward_text_round_trips(read, form, records):
    table = pd.DataFrame(records)
    found = read(WRITERS[form](table)) if form in WRITERS else read_log(table)
    assert core(found) == [
        (*record.values(), None) for record in table[["question", "contexts", "answer"]].to_dict("records")
    ]


def test_input_past_the_limits_is_refused(read, monkeypatch):
    good, deep = '{"question": "Q", "passages": ["[[[["]}\n', "[" * 65 + "]" * 65
    assert "limit is 64 levels" in read(good + f'{{"question": "Q", "passages": [], "x": {deep}}}')[1].error
    assert "limit is 64 levels" in read(f"question,contexts\nQ,{'[' * 100_000}'a'")[0].error
    assert "limit is 64 levels" in read(f"[{good}, {'[' * 100_000}")[1].error
    huge = json.dumps({"question": "x" * 16_000_001, "passages": []})
    assert "limit of 16,000,000 characters" in read(good + huge)[1].error
    monkeypatch.setattr(files, "LONGEST_JSON", 1000)
    assert len(read(good * 100)) == 100
    for endless in ("[" + ",".join([good] * 100) + "]", "{" + " " * 2000):
        with pytest.raises(InputError, match=r"1,000 characters"):
            read(endless)


@pytest.mark.parametrize("cell", ["x" * 1000, "x" * 999 + "\n"], ids=["one line", "many lines"])
def test_a_huge_cell_costs_only_its_row(read, cell):
    _, huge, last = read(f'question,context\nQ,P\nQ,"{cell * 17_000}"\nLast,P')
    assert "line 3: a cell is over the limit" in huge.error and last.question == "Last"


@pytest.mark.parametrize("filling", [b"x", b"\n", b"Q,P\n"])
def test_a_gzip_bomb_is_refused_before_any_record(tmp_path, filling):
    block = gzip.compress(filling * (4_000_000 // len(filling)))
    (path := tmp_path / "log.gz").write_bytes(gzip.compress(b"question,context\nQ,P\n") + block * 750)
    with pytest.raises(InputError, match="unpacks to over 250 times"):
        read_log(path)


def test_a_zip_bomb_is_refused_and_a_long_repetitive_log_is_read(read):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as book:
        book.writestr("xl/sharedStrings.xml", b" " * 60_000_000)
    with pytest.raises(InputError, match="unpacks to over 250 times"):
        read(file.getvalue())
    rows = "".join(f"Q{n},{'The same passage. ' * 1000}\n" for n in range(2000))
    assert len(read(gzip.compress(f"question,context\n{rows}".encode(), 1))) == 2000


CASES = DATA / "cases"
EXPECTED = json.loads((CASES / "logs/expected.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", EXPECTED)
def test_a_log_that_is_easy_to_misread(name):
    try:
        found = list(read_log(CASES / "logs" / name))
    except InputError as error:
        found = [Failure(str(error))]
    errors = " ".join(f.error for f in found if isinstance(f, Failure)).replace(name, "")
    if isinstance(EXPECTED[name], dict):
        assert EXPECTED[name]["error"] in errors
        return
    assert not errors
    for example, want in zip(found, EXPECTED[name], strict=True):
        got = as_record(example) | {"passages": [p.text for p in example.passages]}
        if "prompt_has" in want:
            prompt = example.prompt and "\n".join(text for _, text in example.prompt.messages)
            got["prompt_has"] = (
                want["prompt_has"] if prompt and (want["prompt_has"] or "\0") in prompt else prompt
            )
        assert {key: got[key] for key in want} == want


def test_the_other_hard_cases():
    assert [e.answer for e in list(read_log(CASES / "null_answer.jsonl"))[:2]] == ["", "Aul"]
    labelled = [
        (e.prompt, e.system, e.metadata.get("prompt")) for e in read_log(CASES / "prompt_label.jsonl")
    ]
    system = "You are a helpful assistant."
    assert labelled == [(None, None, None), (None, None, "v2"), (None, system, system)] * 2
    *before, broken, after = read_log(CASES / "one_bad_quote.csv")
    assert [e.answer for e in [*before, after]] == [f"A{n}" for n in range(100) if n != 98]
    assert "line 100: a quotation mark is out of place" in broken.error
    with pytest.warns(UserWarning, match="Lines 2 to 4"):
        swallowed = [e.passages[0].text for e in read_log(CASES / "quote_swallows.tsv")]
    assert swallowed == ['"To be, or not to be', "In 1600.", 'The screen is 15"']


@pytest.mark.parametrize("later", ["P", '15"', '"P, and so on"', '"P\nP"'])
def test_a_stray_quotation_mark_swallows_no_row(read, later):
    broken, *rest = read(f'question,context,answer\nQ,"To be, or not,1\nQ,P,2\nQ,{later},3\nQ,P,4\n')
    assert "line 2: a quotation mark" in broken.error and [e.answer for e in rest] == ["2", "3", "4"]


def test_a_quoted_cell_that_may_be_two_rows_is_named_and_prose_is_not(read, recwarn):
    [prose] = read('question,context,answer\nQ,"Red, green\nblue, cyan, black\npink, grey",A\n')
    assert not prose.notes and not recwarn
    [doubted] = read('question,context,answer\nQ,"To be,1\nQ,15",2\n')
    assert "Lines 2 to 3" in doubted.notes[0] and "line 2" in str(recwarn.pop().message)


def test_every_sheet_of_a_workbook_is_read_or_named(read):
    book = openpyxl.Workbook()
    book.active.append(["Question", "is what the user asked"])
    for title, rows in {
        "March": [["Log"], [], *ROWS],
        "April": [ROWS[0], ["Q", "P", 0.15, 2.5], ["Q", None, "=> A"]],
    }.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    sheet["C2"].number_format, sheet["D2"].number_format = "0%", "0.00"
    book.save(file := io.BytesIO())
    with pytest.warns(UserWarning, match="the sheet 'Sheet' was not read"):
        found = read(file.getvalue())
    assert core(found) == [*core(PLAIN), ("Q", ["P"], "15%", "2.50"), ("Q", [], "=> A", None)]
    assert [e.metadata["sheet"] for e in found] == ["March"] * 3 + ["April"] * 2


def one(columns=None, **fields):
    [found] = read_log([{"query": "Who?", "contexts": ["Ann did it."], **fields}], columns=columns)
    return found


@pytest.mark.parametrize(
    ("fields", "answer", "gold"),
    [
        *(({name: "A"}, "A", None) for name in ["LLM Response", "botReply", "outputs.answer", "answer_text"]),
        ({"Answer": "G", "Bot Answer": "A"}, "A", "G"),
        ({"answer": "G", "prediction": "A"}, "A", "G"),
        ({"answer": "", "response": "A"}, "A", None),
        ({"answer": "G", "result": None}, "", "G"),
        ({"answer": "A", "result": "PASS"}, "A", None),
        ({"answer": "A", "raw_answer": "A!", "Ideal Answer": "G"}, "A", "G"),
        ({"predicted_answers": "A", "ground_truth_answers": ["G"]}, "A", "G"),
        (
            {"response_time": "2 s", "has_answer": "yes", "judge_output": "fine", "answer_f1": "0.5"},
            None,
            None,
        ),
    ],
)
def test_which_field_is_the_answer(fields, answer, gold):
    found = one(**fields)
    assert (found.answer, found.gold) == (answer, gold)


@pytest.mark.parametrize(
    ("fields", "path"),
    [
        ({"answer_gpt4": "A"}, "answer_gpt4"),
        ({"retrieval_augmented_answer": "A"}, "retrieval_augmented_answer"),
        ({"Assistant": "A"}, "Assistant"),
        ({"llm": {"replies": ["A"]}}, "llm.replies.0"),
        ({"outputs": {"text": "A"}}, "outputs.text"),
    ],
)
def test_the_model_never_answers_while_a_likely_answer_is_unused(fields, path):
    assert f"answer={path}'" in one(**fields).error
    assert one(f"answer={path}", **fields).answer == "A" and one("answer=", **fields).answer is None


@pytest.mark.parametrize(
    "names", [("answer", "output"), ("answer", "llm_response"), ("GPT Answer", "Llama Answer")]
)
def test_two_possible_answers_are_ambiguous(names):
    assert "could be the answer" in one(**dict(zip(names, "AB", strict=True))).error


@pytest.mark.parametrize("path", ["chat.-1.content", "chat[-1].content", "chat.2.content"])
def test_an_index_in_columns(path):
    chat = [{"content": text} for text in "ABC"]
    assert one({"answer": path}, chat=chat).answer == "C"
    assert "there is no" in one("answer=chat.-4.content", chat=chat).error


TABLE_TEXT = "| a | b |\n|---|:--:|\n| 1 | 2 |"


@pytest.mark.parametrize(
    ("cells", "passages"),
    [
        ([("context", "A"), ("context.1", "B"), ("context.2", "")], ["A", "B"]),
        ([("Context", "A"), ("Context", "B")], ["A", "B"]),
        ([("doc1", "a.md"), ("chunk 10", "B"), ("chunk 1", "A")], ["A", "B"]),
        ([("context", "A"), ("context_512", "B")], ["A"]),
        ([("context", "A|B")], ["A|B"]),
        ([("retrieval_context", f"Home | About|{TABLE_TEXT}|C")], ["Home | About", TABLE_TEXT, "C"]),
        ([("retrieval_context", "deepeval_source=a.md,deepeval_context=A|B")], ["A", "B"]),
        ([("retrieval_context", ""), ("context", "the ideal context")], []),
        *(
            ([("context", text)], [text])
            for text in [
                "[[Hesby]]",
                '["Hamlet"] is Will\'s.',
                '{"sku": "A',
                '[{"sku": 1}]',
                "{'a'} is a set",
            ]
        ),
    ],
)
def test_passages_in_cells(read, cells, passages):
    [found] = read(written(zip(("question", "Q"), *cells, strict=True)))
    assert [p.text for p in found.passages] == passages


def test_records_inside_other_objects():
    answer = {"data": "A", "query": "Q", "documents": [{"content": "P", "meta": {"file_path": "a.md"}}]}
    saved = {"type": "haystack.dataclasses.answer.GeneratedAnswer", "init_parameters": answer}
    report = {"questions": ["Q"], "contexts": [["P"]], "predicted_answers": ["A"], "faithfulness": [1.0]}
    for log in (saved, {"builder": {"answers": [saved]}}, {"q1": answer}, {"questions": [answer]}, report):
        assert core(read_log([log])) == [("Q", ["P"], "A", None)]
    assert next(read_log([answer])).passages[0].source == "a.md"
    run = {
        "testCases": [answer],
        "conversationalTestCases": [{"turns": []}],
        "metricsScores": [{"passes": 1}],
    }
    assert [type(found).__name__ for found in read_log([{"testRunData": run}])] == ["Example", "Failure"]


@pytest.mark.parametrize(
    "history",
    [
        [["Hi", "Yes?"]],
        [{"human": "Hi", "ai": "Yes?"}],
        [["human", "Hi"], ["ai", "Yes?"]],
        "[('Hi', 'Yes?')]",
        "[HumanMessage(content='Hi', additional_kwargs={}), AIMessage(content='Yes?')]",
    ],
)
def test_forms_of_history(history):
    assert one(chat_history=history).history == (Turn("user", "Hi"), Turn("assistant", "Yes?"))


SYSTEM, ASKED, EARLIER = ["system", "Be brief."], ["user", "Who?"], [["user", "Hi"], ["assistant", "Yes?"]]


@pytest.mark.parametrize(
    ("fields", "traced", "system", "turns", "answer"),
    [
        ({"prompt": "Who?"}, False, None, 0, None),
        ({"prompt": "Answer this: Who?"}, False, None, 0, None),
        ({"prompt": "Use {context} to answer {question}."}, False, None, 0, None),
        ({"prompt": {"name": "rag", "version": 2}}, False, None, 0, None),
        ({"prompt": "Be brief.", "system": "S"}, False, "S", 0, None),
        ({"prompt": [SYSTEM, ["user", "Answer this: Who?"]]}, False, "Be brief.", 0, None),
        ({"prompt": "Ann\ndid it. Who?"}, True, None, 0, None),
        ({"messages": [SYSTEM]}, False, "Be brief.", 0, None),
        ({"messages": EARLIER}, False, None, 2, None),
        (
            {"messages": [SYSTEM, *EARLIER, ASKED, ["assistant", "Ann did it."]]},
            False,
            "Be brief.",
            2,
            "Ann did it.",
        ),
        ({"messages": [ASKED], "prompt": "Ann did it. Who?"}, True, None, 0, None),
        ({"messages": [["user", "Context: none. Who?"]]}, True, None, 0, None),
        ({"messages": [SYSTEM, ASKED], "contexts": []}, True, None, 0, None),
        ({"messages": [SYSTEM, ASKED], "prompt_is_complete": True}, True, None, 0, None),
    ],
)
def test_only_a_whole_prompt_is_traced_as_one(fields, traced, system, turns, answer):
    found = one(**fields)
    assert (bool(found.prompt), found.system, len(found.history), found.answer) == (
        traced,
        system,
        turns,
        answer,
    )
    assert list(read_log([as_record(found)])) == [found]


def test_an_image_in_a_logged_prompt_is_noted():
    parts = [
        {"type": "text", "text": "Ann did it. Who?"},
        {"type": "image_url", "image_url": {"url": "a.png"}},
    ]
    [note] = one(messages=[{"role": "user", "content": parts}]).notes
    assert "image" in note
