"""Other tools' layouts, tables, and trace exports."""

import csv
import gzip
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rag_circuits.core.errors import InputError
from rag_circuits.core.own_prompts import not_found
from rag_circuits.logs import files
from rag_circuits.logs.read import read_log

DATA = Path(__file__).parent / "data"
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
    **{name: SHEET.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le")},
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


def test_a_code_page_is_read_with_a_warning_or_by_name(read):
    with pytest.warns(UserWarning, match="Windows-1252"):
        assert read(written(ROWS[:3]).encode("cp1252")) == PLAIN[:2]
    assert read("question,context\n北辰?,P".encode("gbk"), encoding="gbk")[0].question == "北辰?"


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
    assert "limit is 64 levels" in read(f"question,contexts\nQ,{'[' * 100_000}")[0].error
    assert "over 16,000,000 characters" in read(good + json.dumps({"question": "x" * 16_000_001}))[1].error
    monkeypatch.setattr(files, "LONGEST_FILE", 1000)
    assert len(read(good * 100)) == 100
    for endless in ("[" + ",".join([good] * 100) + "]", "{" + " " * 2000 + good):
        with pytest.raises(InputError, match=r"1,000 characters.*use JSON Lines"):
            read(gzip.compress(endless.encode()))


EXPORTS = sorted(file for file in (DATA / "traces").iterdir() if file.suffix not in (".py", ".md", ""))


@pytest.mark.parametrize("file", EXPORTS, ids=lambda file: file.name)
def test_a_trace_export_gives_the_answers_and_names_the_incomplete_traces(file):
    found = list(read_log(file))
    whole = sorted((e for e in found if not hasattr(e, "error")), key=lambda e: -len(e.passages))
    assert core(whole, False) == core(PLAIN, False)
    assert all(e.passages[0].source == "doc0.md" and e.prompt and not not_found(e) for e in whole)
    bad = [record for record in found if hasattr(record, "error")]
    assert all(record.incomplete and record.id in record.error for record in bad)
    assert sorted(record.error.split("has no ")[1].split()[0] for record in bad) == [
        "generation",
        "retrieval",
    ]


def test_a_rewrite_and_a_grader_are_passed_over_and_a_failure_is_named():
    def run(trace, time, kind, given, result, **more):
        return {
            "trace_id": trace,
            "start_time": time,
            "run_type": kind,
            "inputs": given,
            "outputs": result,
            **more,
        }

    runs = [
        run("a", "4", "llm", {"prompt": "Is this supported? Ann did it. Ann"}, {"output": "yes"}),
        run("a", "3", "llm", {"prompt": "Ann did it. Who?"}, {"choices": [{"message": {"content": "Ann"}}]}),
        run("a", "2", "retriever", {"query": "culprit"}, {"documents": ["Ann did it.", "Ann did it."]}),
        run("a", "1", "llm", {"prompt": "Rewrite: Who?"}, {"output": "culprit"}),
        run("a", "0", "chain", {"question": "Who?"}, None, id="a"),
        run("b", "0", "retriever", {"query": "Why?"}, {"documents": []}),
        run("b", "1", "llm", {"prompt": "Why?"}, None, error="rate limit"),
        run(None, "1", "llm", {}, {}, parent_run_id="z"),
    ]
    good, failed, orphan = read_log(runs)
    assert core([good]) == [("Who?", ["Ann did it."], "Ann", None)]
    assert "generation failed: rate limit" in failed.error and "row 8: a span has no trace id" in orphan.error
