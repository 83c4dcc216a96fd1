import gzip
import json
import os
import pickle
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rag_circuits.core.errors import Failure, InputError
from rag_circuits.core.example import Example, Passage, Turn
from rag_circuits.logs.fields import as_passages, as_record
from rag_circuits.logs.read import read_log

PLAIN = Path(__file__).parents[1] / "data" / "logs" / "plain.jsonl"
TEXT = PLAIN.read_text(encoding="utf-8")
RECORDS = [json.loads(line) for line in TEXT.splitlines()]
GOOD = '{"question": "Q", "passages": ["P"]}'


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("logs") / "log.jsonl"

    def read(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_log(path))

    return read


def line(**fields):
    return json.dumps({"question": "Q", "passages": ["P"], **fields}, ensure_ascii=False)


def test_the_plain_log():
    assert [(e.id, len(e.passages), e.answer, e.gold) for e in read_log(PLAIN)] == [
        ("1", 3, "The Aul", "Dessel"),
        ("2", 2, "14 days", "14 days"),
        ("3", 1, "2019", "2011"),
    ]


FORMS = {
    **{name: TEXT.encode(name) for name in ("utf-8-sig", "utf-16")},
    "big-endian": ("\ufeff" + TEXT).encode("utf-16-be"),
    "blank lines at the start": "\n" * 50_000 + TEXT,
    "arrays that were joined": "\n".join(json.dumps([r]) for r in RECORDS),
    "wrapped, with the list opened on line 1": '{"results": [\n  ' + ",\n  ".join(TEXT.splitlines()) + "]}",
    "crlf": TEXT.replace("\n", "\r\n"),
    "cr": TEXT.replace("\n", "\r"),
    "blank lines at the end": TEXT + "\n \n",
    "joined files": "".join(f"\ufeff{row}\n" for row in TEXT.splitlines()),
    "gzip": gzip.compress(TEXT.encode()),
    "array": json.dumps(RECORDS),
    "indented array": json.dumps(RECORDS, indent=2),
    "capitals": json.dumps([{key.title(): value for key, value in r.items()} for r in RECORDS]),
    "parquet": pd.DataFrame(RECORDS).to_parquet(),
}


@pytest.mark.parametrize("form", FORMS)
def test_other_forms_read_as_the_plain_log(read, form):
    assert read(FORMS[form]) == list(read_log(PLAIN))


def test_the_default_id_is_the_records_place(read):
    indented = json.dumps(json.loads(GOOD), indent=1)
    for text in (f"\n{GOOD}\n\n{GOOD}", f"\n{indented}\n{indented}\n"):
        assert [e.id for e in read(text)] == ["1", "2"]


def test_every_field(read):
    passage = {"text": "P", "title": 1984, "source": "a.md", "rank": "2", "score": 0.5}
    history = [{"role": "user", "content": "Hi"}, {"role": "Assistant", "content": "Yes?"}]
    fields = {"id": 0, "gold": ["a", "b"], "aliases": "c", "system": "S", "history": history}
    [example] = read(line(passages=[passage], shop="x", metadata={"v": 2}, **fields))
    assert example == Example(
        id="0",
        question="Q",
        passages=(Passage("P", "1984", "a.md", 2, metadata={"score": 0.5}),),
        gold="a",
        aliases=("b", "c"),
        system="S",
        history=(Turn("user", "Hi"), Turn("assistant", "Yes?")),
        metadata={"shop": "x", "v": 2},
    )
    assert read(json.dumps(as_record(example))) == [example]


@pytest.mark.parametrize(
    "written", ["2.50", "1e3", "0", "-7", "12345678901234567890.10", "true", '"007"', '"NA"', '""']
)
def test_answers_stay_as_written(read, written):
    [example] = read(f'{GOOD[:-1]}, "answer": {written}, "score": 0.10}}')
    assert example.answer == written.strip('"')
    assert pickle.loads(pickle.dumps(example)).metadata == {"score": 0.1}


def test_nothing_retrieved_and_nothing_answered(read):
    examples = read(
        "\n".join([line(passages=[], answer=None), line(passages=None, answer=float("nan"), gold="")])
    )
    assert [(e.passages, e.answer, e.gold) for e in examples] == [((), "", None)] * 2


def test_line_separators_in_text_are_text(read):
    [example] = read(line(question=" a\u2028b\u2029c\x85d "))
    assert example.question == " a\u2028b\u2029c\x85d "


@pytest.mark.parametrize(
    "text",
    [
        r'{"question": "\ud83c\udf89 \\ud83c", "passages": ["cut \ud83c"], "\uDF89": "\udf89"}',
        r'[{"question": "🎉 \\ud83c", "passages": "[\"cut \\ud83c\"]"}]',
        "question,passages\n🎉 \\ud83c,['cut \\ud83c']",
    ],
)
def test_half_a_character_is_read_as_the_replacement_character(read, text):
    [example] = read(text)
    assert (example.question, example.passages[0].text) == ("🎉 \\ud83c", "cut \ufffd")
    assert json.dumps(as_record(example), ensure_ascii=False).encode()


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ('{"question": "Q", "passages": [', "not valid JSON"),
        ("# exported on Monday", "expecting value at '# exported on"),
        ("[1, 2]", "expected a JSON object"),
        ("[" * 100_000, "nested too deeply"),
        ('{"question": "Q", "hits": []}', "no 'passages' key; keys found: 'question', 'hits'"),
        (line(question=" "), "question is empty"),
        (line(question=None), "question must be text, not null"),
        (line(passages="['P', 'cut of"), "was it cut off"),
        (line(answer="A", response="B"), "both 'answer' and 'response' could be the answer"),
        (line(passages=["P", None]), "passage 2 must be text"),
        (line(passages=[{"words": "P"}]), "passage 1 has no 'text' key that holds text; keys found: 'words'"),
        (line(passages=[{"text": "P", "rank": 0.5}]), "whole number"),
        (line(answer=["a"]), "answer must be text, not a list"),
        (line(history="Hi"), "history must be a list"),
        (line(history=[{"role": "system", "content": "S"}]), "under the key 'system'"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_a_bad_line_loses_no_other(read, bad, cause):
    first, second, third = read("\n".join([GOOD, bad, GOOD]))
    assert (first.question, third.question, third.id) == ("Q", "Q", "3")
    assert isinstance(second, Failure) and second.line == 2
    assert "log.jsonl, line 2: " in second.error and cause in second.error and "\n" not in second.error


def test_a_bad_record_keeps_its_id(read):
    assert read(line(id="t-7", passages=3))[0].id == "t-7"


def test_a_repeated_id_loses_no_record(read):
    found = read("\n".join([*(line(id=id) for id in ["a", "a", "a#2", "a", 6]), line()]))
    assert [e.id for e in found] == ["a", "a#2", "a#2#2", "a#3", "6", "6#2"]
    assert [e.metadata.get("logged_id") for e in found] == [None, "a", "a#2", "a", None, None]


MANY = [{"question": f"Q{n}", "context": f"P{n}\nP", "answer": f"{n**5}."} for n in range(60)]


@pytest.mark.parametrize(
    "text",
    [
        "".join(json.dumps(record) + "\n" for record in MANY),
        "".join(json.dumps(record, indent=1) + "\n" for record in MANY),
        json.dumps(MANY),
        json.dumps(MANY, indent=1),
        pd.DataFrame(MANY).to_csv(index=False),
    ],
    ids=["jsonl", "jq", "array", "indented array", "csv"],
)
def test_a_cut_off_gzip_keeps_every_whole_record_and_no_other(read, text):
    packed = gzip.compress(text.encode())
    for size in range(len(packed) // 2, len(packed) - 20, 23):
        *whole, last = read(packed[:size])
        arrived = zlib.decompressobj(31).decompress(packed[:size]).decode()
        begun = sum(f"Q{n}" in arrived for n in range(60))
        assert len(whole) in (begun - 1, begun) and "the file is cut off" in last.error
        assert [e.answer for e in whole] == [record["answer"] for record in MANY[: len(whole)]]


def test_the_records_before_a_bad_byte_or_a_broken_item_are_kept(read):
    *whole, bad = read(f"{GOOD}\n{GOOD}\n{line(answer='é')}\n{GOOD}".encode("cp1252"))
    assert len(whole) == 2 and bad.line == 3 and "--encoding" in bad.error and "was not read" in bad.error
    first, last = read(f"[{GOOD},\n{GOOD[:-1]}]")
    assert first.question == "Q" and "record 2: not valid JSON" in last.error and "line 2" in last.error


@pytest.mark.parametrize("form", ["crlf", "gzip", "parquet"])
def test_standard_input(monkeypatch, form):
    source, sink = os.pipe()
    with os.fdopen(sink, "wb") as pipe:
        pipe.write(FORMS[form].encode() if form == "crlf" else FORMS[form])
    with os.fdopen(source) as pipe:
        monkeypatch.setattr("sys.stdin", pipe)
        assert list(read_log(Path("-"))) == list(read_log(PLAIN))


def test_a_folder_names_every_file_that_it_does_not_read(tmp_path):
    (tmp_path / "old").mkdir()
    files = {"10.json": line(answer="ten"), "2.json": line(answer="two"), "3.json": "{", "notes.txt": "Hi"}
    for name, text in (files | {"old/a.csv": "question,context,answer\nQ,P,old", ".x.json": GOOD}).items():
        (tmp_path / name).write_text(text)
    with pytest.warns(UserWarning, match=r"not read.*: \.x\.json, notes\.txt"):
        two, broken, ten, old = read_log(tmp_path)
    assert [(e.id, e.answer, e.metadata["file"]) for e in (two, ten, old)] == [
        ("1", "two", "2.json"),
        ("3", "ten", "10.json"),
        ("4", "old", "old/a.csv"),
    ]
    assert "3.json, line 1: not valid JSON" in broken.error


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no records"),
        ("\ufeff\n\n", "no records"),
        ("[]", "no records"),
        ("// Monday\n" + json.dumps(RECORDS, indent=1), "line 1 comes before the JSON"),
        ("asked,found\nQ,P\n", "name yours with --columns"),
        ("question,passages,question\nQ,P,R\n", "two columns are named 'question'"),
        ('question,passages\nR,"P\n', "line 2: a quotation mark is out of place"),
        ("question,passages\nWho, me?,P\n", "line 2: 3 cells under a header of 2"),
        (b"PK\x03\x04", "not a readable .xlsx"),
        (b"\xd0\xcf\x11\xe0", "save it as .xlsx"),
        (f"[\n{GOOD[:-1]}", r"not valid JSON.*line 2"),
        (gzip.compress(TEXT.encode())[:100], "cut off"),
        *((TEXT.encode(name), "--encoding") for name in ("utf-16-le", "utf-16-be", "utf-32")),
        ("вопрос,ответ\nQ,P".encode("cp1251"), "--encoding"),
        (json.dumps({"question": "北辰"}, ensure_ascii=False, indent=1).encode("gbk"), "--encoding"),
        (b"PAR1 and no more", "Parquet"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_an_unreadable_file_is_an_error(read, content, cause):
    with pytest.raises(InputError, match=rf"\A.*log\.jsonl.*{cause}.*\Z"):
        read(content)


def test_a_missing_file_is_an_error_at_once(tmp_path):
    with pytest.raises(InputError, match="no such file"):
        read_log(tmp_path / "absent.jsonl")
    with pytest.raises(InputError, match="the folder holds no file"):
        read_log(tmp_path)


words = st.text(max_size=8)
filled = words.filter(str.strip)
extras = st.dictionaries(
    st.sampled_from(["metadata", "question", "text", "x"]),
    words | st.fixed_dictionaries({"x": st.integers()}),
)
passages = st.builds(
    Passage, words, words, st.none() | words, st.none() | st.integers(-9, 999), metadata=extras
)
examples = st.builds(
    Example,
    id=filled,
    question=filled,
    passages=st.lists(passages, max_size=2).map(tuple),
    answer=st.none() | words,
    gold=st.none() | filled,
    aliases=st.lists(filled, max_size=2).map(tuple),
    system=st.none() | words,
    history=st.lists(st.builds(Turn, text=words), max_size=2).map(tuple),
    metadata=extras,
)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(examples)
def test_a_printed_example_reads_back(read, example):
    assert read(json.dumps(as_record(example), ensure_ascii=False)) == [example]


def test_passages_from_python():
    given = ["a", {"text": "b", "rank": np.int64(1)}, Passage("c")]
    assert as_passages(iter(given)) == (Passage("a"), Passage("b", rank=1), Passage("c"))
    assert as_passages(np.array(["a"])) == as_passages(pd.Series(["a"])) == (Passage("a"),)


@pytest.mark.parametrize(
    "values",
    ["text", {"text": "a"}, Passage("a"), pd.DataFrame({"text": ["a"]}), [["a"]], [np.nan], ["\ud83c"]],
)
def test_what_is_not_a_list_of_passages(values):
    with pytest.raises(InputError, match="passage"):
        as_passages(values)


def test_python_objects_in_a_record_are_read_by_their_fields():
    passages = (Passage("P", "T", "a.md", 1, metadata={"score": 2}), Passage("R"))
    history = (Turn("user", "Hi"), Turn("assistant", "Yes?"))
    [example] = read_log([{"question": "Q", "passages": iter(passages), "history": history}])
    assert (example.passages, example.history) == (passages, history)
