import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from rag_circuits.core.errors import Failure, InputError, ModelError
from rag_circuits.core.example import Example, Passage
from rag_circuits.runs.map import each, run_map
from rag_circuits.runs.rows import read_rows, write_rows
from rag_circuits.runs.store import Store, make_key


@pytest.fixture
def store(tmp_path):
    return Store("things", tmp_path)


def mapped(items, work, store):
    return run_map(items, work, store=store, key=lambda n: make_key(n=n), label="Mapping")


def test_keys_stay_the_same_between_releases():
    assert make_key(passages=4, question="Who?") == "efec20a2d543e07ef699518d5f1de766"


def test_keys_see_every_difference():
    example = Example("a", "Who?", (Passage("x"), Passage("y")))
    values = [1, "1", True, 1.5, None, [1], {"1": 1}, math.nan, "NaN", "\ud800", example]
    values += [replace(example, passages=example.passages[::-1]), replace(example, metadata={"k": 1})]
    assert len({make_key(value=value) for value in values}) == len(values)


def test_keys_ignore_spelling():
    assert make_key(a={"x": np.int64(1), "y": (2, 3)}) == make_key(a={"y": np.array([2, 3]), "x": 1})


@pytest.mark.parametrize("value", [{1, 2}, object(), Path("a"), b"a", {1: "a"}, len, Passage])
def test_keys_refuse_what_has_no_single_spelling(value):
    with pytest.raises(InputError, match=r"key\.settings\[0\]"):
        make_key(settings=[value])


def test_records_keep_undefined_numbers(store):
    assert store.get("k") is None
    store.put("k", {"nan": np.float32("nan"), "low": -math.inf, "text": "NaN 語", "ids": np.arange(2)})
    record = store.get("k")
    assert math.isnan(record.pop("nan"))
    assert record == {"low": -math.inf, "text": "NaN 語", "ids": [0, 1]}


def test_the_default_store_is_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RAG_CIRCUITS_CACHE", str(tmp_path))
    Store("things").put("k", {})
    assert Store("things", tmp_path).get("k") == {}
    assert Store("others", tmp_path).get("k") is None


@pytest.mark.parametrize("content", [b"", b'{"version": 1, "rec', b"\xff\xfe\xfd", b"[]", b'{"version": 1}'])
def test_a_corrupt_record_is_computed_again(store, tmp_path, content):
    mapped([1], each(lambda n: {"run": 1}), store)
    next(tmp_path.rglob("*.json")).write_bytes(content)
    with pytest.warns(UserWarning, match="corrupt"):
        assert mapped([1], each(lambda n: {"run": 2}), store) == [{"run": 2}]


def test_a_newer_record_is_refused(store, tmp_path):
    store.put("k", {})
    next(tmp_path.rglob("*.json")).write_text('{"version": 99}')
    with pytest.raises(InputError, match="version 99"):
        store.get("k")


def test_side_files_leave_the_record_alone(store):
    store.put("k", {"a": 1})
    store.path("k", ".json").write_text("side")
    assert store.get("k") == {"a": 1}


@pytest.mark.parametrize("key", ["", "../k", "a/b"])
def test_a_key_is_not_a_path(store, key):
    with pytest.raises(InputError, match="the key"):
        store.put(key, {})


def test_the_map_keeps_order_and_computes_only_what_is_missing(store):
    calls = []

    def backwards(items):
        calls.append(items)
        return ((n, {"pair": (n, n)}) for n in reversed(items))

    first = mapped(iter([3, 1, 3]), backwards, store)
    assert first == [{"pair": [3, 3]}, {"pair": [1, 1]}, {"pair": [3, 3]}]
    assert mapped([3, 1, 3], backwards, store) == first
    assert mapped([], backwards, store) == []
    assert mapped([1, 2], backwards, store)[1] == {"pair": [2, 2]}
    assert calls == [[3, 1], [2]]


def test_a_failure_loses_nothing_else_and_is_tried_again(store):
    def picky(n):
        if n == 2:
            raise InputError("too\nlong")
        return {"inverse": 1 / n}

    results = mapped([0, 2, 4], each(picky), store)
    assert results == [Failure("ZeroDivisionError: division by zero"), Failure("too long"), {"inverse": 0.25}]
    assert "in picky" in results[0].traceback
    assert mapped([0, 2, 4], each(lambda n: {}), store) == [{}, {}, {"inverse": 0.25}]


def test_an_item_never_yielded_is_a_failure(store):
    kept, dropped = mapped([1, 2], lambda items: [(1, {})], store)
    assert kept == {}
    assert "no result" in dropped.error


def test_an_item_never_asked_for_is_a_defect(store):
    with pytest.raises(ValueError, match="not given"):
        mapped([1], lambda items: [(2, {})], store)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ModelError])
def test_a_stopped_map_keeps_what_it_finished(store, error):
    def work(items):
        yield 1, {"n": 1}
        raise error

    with pytest.raises(error):
        mapped([1, 2], work, store)
    assert mapped([1, 2], each(lambda n: {}), store) == [{"n": 1}, {}]


def test_rows_come_back_with_their_provenance(tmp_path):
    frame = pd.DataFrame({"id": ["a", None], "ok": [True, False], "x": [0.5, np.nan], "v": [[1.0], []]})
    write_rows(tmp_path / "new" / "r.parquet", frame, {"model": "toy"})
    rows = read_rows(tmp_path / "new" / "r.parquet")
    pd.testing.assert_frame_equal(rows.drop(columns="v"), frame.drop(columns="v"))
    assert [list(v) for v in rows["v"]] == [[1.0], []]
    assert rows.attrs == {"version": 1, "provenance": {"model": "toy"}}


def test_equal_rows_are_equal_bytes(tmp_path):
    frame = pd.DataFrame({"id": ["a", "b", "c"], "x": [1, 2, 3]})
    a, b, c = (tmp_path / name for name in "abc")
    write_rows(a, frame, {"m": 1, "n": 2})
    write_rows(
        b, pd.concat([frame[:1], frame[1:]]).astype({"id": object}).set_axis([7, 3, 5]), {"n": 2, "m": 1}
    )
    write_rows(c, read_rows(a).set_index("id"), {"m": 1, "n": 2})
    assert a.read_bytes() == b.read_bytes() == c.read_bytes()


def test_no_rows_can_be_written(tmp_path):
    write_rows(tmp_path / "r", pd.DataFrame(), {})
    assert read_rows(tmp_path / "r").empty


def test_unusable_rows_get_one_line(tmp_path):
    path = tmp_path / "r.parquet"
    with pytest.raises(InputError, match="can't write"):
        write_rows(path, pd.DataFrame({"mixed": [1, "a"]}), {})
    with pytest.raises(InputError, match="no result rows"):
        read_rows(path)
    path.write_text("text")
    with pytest.raises(InputError, match="as Parquet"):
        read_rows(path)
    pd.DataFrame({"x": [1]}).to_parquet(path)
    with pytest.raises(InputError, match="no format version"):
        read_rows(path)
    header = {"rag_circuits": json.dumps({"version": 99})}
    pq.write_table(pq.read_table(path).replace_schema_metadata(header), path)
    with pytest.raises(InputError, match="version 99"):
        read_rows(path)
