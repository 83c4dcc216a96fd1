"""The cache's keys, its checksums and its privacy."""

import math
import stat
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from rag_circuits.core.errors import InputError
from rag_circuits.core.example import Example, Passage
from rag_circuits.runs.store import Store, make_key


@pytest.fixture
def store(tmp_path):
    return Store("things", tmp_path)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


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
    store.put("k", {"nan": np.float32("nan"), "low": -math.inf, "text": "NaN\n語", "ids": np.arange(2)})
    record = store.get("k")
    assert math.isnan(record.pop("nan"))
    assert record == {"low": -math.inf, "text": "NaN\n語", "ids": [0, 1]}


def test_arrays_keep_their_type_shape_and_order(store):
    arrays = {"turned": np.arange(12, dtype=np.float16).reshape(3, 4).T, "none": np.zeros((0, 5), np.int8)}
    store.put_arrays("k", {}, arrays)
    for name, found in store.get_arrays("k")[1].items():
        np.testing.assert_array_equal(found, arrays.pop(name), strict=True)
    assert not arrays


def test_any_changed_or_lost_byte_is_noticed(store, tmp_path):
    store.put_arrays("k", {"share": 0.25}, {"credit": np.ones(3)})
    [file] = tmp_path.rglob("k.*")
    whole = file.read_bytes()
    for i, byte in enumerate(whole):
        for damaged in (whole[:i], whole[:i] + bytes([byte ^ 1]) + whole[i + 1 :]):
            file.write_bytes(damaged)
            with pytest.warns(UserWarning, match="damaged"):
                assert store.get("k") is None


def test_the_default_store_is_in_the_cache_and_is_private(empty_cache):
    Store("things").put("k", {})
    assert Store("things", empty_cache).get("k") == {} and Store("others").get("k") is None
    assert (mode(empty_cache), [mode(file) for file in empty_cache.rglob("k.*")]) == (0o700, [0o600])


@pytest.mark.parametrize(("before", "after"), [(0o755, 0o700), (0o1777, 0o1777)])
def test_an_existing_cache_is_closed_but_a_folder_for_everyone_is_not(empty_cache, before, after):
    old, unrelated = empty_cache / "explanations", empty_cache / "photos"
    (old / "ab").mkdir(parents=True)
    (old / "ab/ab12.record.json").write_text("a user's text")
    unrelated.mkdir()
    for folder, bits in [(old, 0o755), (unrelated, 0o755), (empty_cache, before)]:
        folder.chmod(bits)
    Store("things")
    assert (mode(empty_cache), mode(empty_cache / "things"), mode(unrelated)) == (after, 0o700, 0o755)
    assert 0o700 in (mode(empty_cache), mode(old))


def test_a_cache_that_cannot_be_made_names_the_variable(empty_cache):
    empty_cache.write_text("a file")
    with pytest.raises(InputError, match="not a folder; set RAG_CIRCUITS_CACHE"):
        Store("things")


def test_arrays_are_computed_once(tmp_path):
    store = Store("things", tmp_path)
    first = store.get_or_compute_arrays("k", lambda: {"counts": np.arange(3)})
    again = store.get_or_compute_arrays("k", lambda: pytest.fail("it was computed again"))
    assert first["counts"].tolist() == again["counts"].tolist() == [0, 1, 2]


def test_a_look_up_counts_an_empty_record_as_saved(tmp_path):
    store = Store("things", tmp_path)
    store.put("done", {})
    assert store.look_up({"done": 1, "new": 2}) == ({"done": {}}, {"new": 2})
