import io
import json
import socket
import time
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from rag_circuits.core.errors import Failure, InputError, ModelError, RagCircuitsError
from rag_circuits.runs.executors import Executor, spread
from rag_circuits.runs.map import progress, run_map
from rag_circuits.runs.rows import read_rows, write_rows
from rag_circuits.runs.store import Store, make_key


@pytest.fixture
def store(tmp_path):
    return Store("things", tmp_path)


def mapped(items, work, store):
    return run_map(items, work, store=store, key=lambda n: make_key(n=n), label="Mapping")


def each(function):
    "The work that calls `function` on one item at a time."

    def work(items):
        for item in items:
            try:
                yield item, function(item)
            except Exception as error:
                yield item, error

    return work


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_record_is_computed_again(store, tmp_path):
    mapped([1], each(lambda n: {"run": 1}), store)
    [file] = [path for path in tmp_path.rglob("*") if path.is_file()]
    file.write_bytes(file.read_bytes()[:-5])
    assert mapped([1], each(lambda n: {"run": 2}), store) == [{"run": 2}]


def test_a_log_shows_a_whole_burst_of_items_while_the_next_is_awaited(monkeypatch):
    monkeypatch.setattr("rag_circuits.runs.map._LOG_SECONDS", 0.01)
    log, deadline = io.StringIO(), time.monotonic() + 60
    with progress("Counting", 20, file=log) as advance:
        for _ in range(16):
            advance()
        while "16/20" not in log.getvalue():
            assert time.monotonic() < deadline
            time.sleep(0.01)
    assert log.getvalue().count("16/20") == 2  # once on the change, and once at the end


def test_spread_passes_on_a_finished_chunk_before_an_earlier_one():
    class LastFirst(Executor):
        def as_completed(self, function, chunks):
            return ((n, function(chunks[n])) for n in reversed(range(len(chunks))))

    found = list(spread(each(lambda n: {"inverse": 1 / n}), LastFirst("ray"), size=2)([0, 1, 2]))
    assert found[0] == (2, {"inverse": 0.5}) and found[2] == (1, {"inverse": 1})
    assert found[1][0] == 0 and "division by zero" in str(found[1][1])


def test_a_slow_chunk_holds_back_no_other(monkeypatch):
    "The stand-in for Ray always finishes the newest chunk first."
    ray = SimpleNamespace(put=lambda f: f, wait=lambda running: (running[-1:], []), get=lambda result: result)
    worker = SimpleNamespace(run=SimpleNamespace(remote=lambda function, chunk: function(chunk)))
    monkeypatch.setattr("rag_circuits.runs.executors._pool", lambda *_: (ray, [worker, worker]))
    assert list(Executor("ray").as_completed(str, range(4))) == [(n, str(n)) for n in (1, 2, 3, 0)]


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


def test_a_cluster_that_is_not_there_is_reported_at_once():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(RagCircuitsError, match=f"can't join the Ray cluster at {address}"):
            list(Executor("ray", address=address).as_completed(str, range(2)))
