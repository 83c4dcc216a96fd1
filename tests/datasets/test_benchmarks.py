import gzip
import json
import os
import shutil
from pathlib import Path

import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rag_circuits.core.errors import InputError
from rag_circuits.core.example import Hop
from rag_circuits.datasets.benchmarks import BENCHMARKS, load_benchmark, read_benchmark

FIXTURES = Path(__file__).parents[1] / "data" / "benchmarks"
ORLA = "Orla Quenby makes glass. She was born in Tarnwick."
HESBY = "Hesby is a port on the Aul."
TARNWICK = "Tarnwick stands on the Dessel."
PASSAGES = {
    "nq": [(TARNWICK, True)],
    "hub_nq": [(TARNWICK, True)],
    "flashrag_nq": [],
    "flashrag_musique": [(ORLA, True), (TARNWICK, True)],
    "dpr_nq": [(TARNWICK, True), ("The Dessel is a river.", None), (HESBY, False), (ORLA, False)],
}
real = pytest.mark.skipif(not os.environ.get("RAG_CIRCUITS_DATA"), reason="needs RAG_CIRCUITS_DATA")


def record(layout):
    return json.loads((FIXTURES / f"{layout}.jsonl").read_text())


def write(path, *records):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(list(records)), path)
    else:
        text = (
            json.dumps(records, indent=1) if ".json" in path.suffixes else "\n".join(map(json.dumps, records))
        )
        path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
    return path


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*.jsonl")), ids=lambda path: path.stem)
def test_every_layout_gives_the_same_question(path):
    [example] = read_benchmark(path)
    assert example.question == "Which river flows through the town where Orla Quenby was born?"
    assert (example.gold, example.answer) == ("Dessel", None)
    expected = PASSAGES.get(path.stem, [(ORLA, True), (HESBY, False), (TARNWICK, True)])
    assert [(p.text, p.supporting) for p in example.passages] == expected


def test_hops_aliases_and_metadata():
    [musique], [wiki], [hotpot], [nq] = (
        load_benchmark(name, folder=FIXTURES) for name in ("musique", "2wikimultihopqa", "hotpotqa", "nq")
    )
    assert musique.hops[1] == Hop("Tarnwick >> river", "Dessel", "12")
    assert wiki.hops[1] == Hop("Tarnwick >> river", "Dessel")
    assert musique.aliases == nq.aliases == ("river Dessel",)
    assert musique.metadata == {"benchmark": "musique", "type": "2hop", "n_hops": 2}
    assert hotpot.metadata == {"benchmark": "hotpotqa", "type": "bridge", "level": "easy", "n_hops": 2}
    assert nq.id == read_benchmark(FIXTURES / "hub_nq.jsonl")[0].id


def test_a_number_sign_that_names_no_earlier_step_is_text(tmp_path):
    fields = record("musique")
    fields["question_decomposition"][0] |= {"question": "Who sang #9 or #1?", "answer": r"A\1"}
    [example] = read_benchmark(write(tmp_path / "m.jsonl", fields))
    assert [hop.question for hop in example.hops] == ["Who sang #9 or #1?", r"A\1 >> river"]


def test_partial_evidence_is_not_labelled(tmp_path):
    fields = record("hotpotqa")
    del fields["context"][2]
    [example] = read_benchmark(write(tmp_path / "h.jsonl", fields))
    assert [p.supporting for p in example.passages] == [None, None]


@pytest.mark.parametrize(
    "file",
    [
        "hotpotqa.jsonl.gz",
        "hotpotqa.json",
        "hotpotqa.json.gz",
        "hotpotqa.parquet",
        "hotpot_dev_distractor_v1.json",
        "hotpotqa/dev.jsonl",
    ],
)
def test_files_are_found_through_the_environment(tmp_path, monkeypatch, file):
    write(tmp_path / file, record("hub_hotpotqa"))
    monkeypatch.setenv("RAG_CIRCUITS_DATA", str(tmp_path))
    assert load_benchmark("hotpotqa") == load_benchmark("hotpotqa", folder=FIXTURES)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"question": ', "not valid JSON"),
        ('{"query": "?"}', "not a known benchmark layout.*'query'"),
        ('{"context": []}', "HotpotQA layout needs the key 'question'"),
        ('{"question": "?", "context": [[1, 2, 3]]}', "not a usable record"),
        (json.dumps(record("musique") | {"answerable": False}), "unanswerable"),
        (json.dumps(record("hotpotqa")), "repeats an earlier record's id"),
    ],
)
def test_a_bad_record_is_named_by_line(tmp_path, line, cause):
    (tmp_path / "b.jsonl").write_text(f"{json.dumps(record('hotpotqa'))}\n\n{line}\n")
    with pytest.raises(InputError, match=rf"b\.jsonl, line 3: .*{cause}"):
        read_benchmark(tmp_path / "b.jsonl")


def test_unknown_names_and_missing_files(tmp_path):
    with pytest.raises(InputError, match="choose from: hotpotqa"):
        load_benchmark("squad")
    with pytest.raises(InputError, match="no such folder"):
        load_benchmark("nq", folder=tmp_path / "absent")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    "A stand-in for the hub, whose repositories are folders."

    def download(repository, *, repo_type, allow_patterns):
        assert repo_type == "dataset"
        root, cache = tmp_path / repository, tmp_path / "cache"
        if not root.is_dir():
            raise ConnectionError("no route\nto the hub")
        files = [p.relative_to(root).as_posix() for p in root.rglob("*") if p.is_file()]
        for file in huggingface_hub.utils.filter_repo_objects(files, allow_patterns=allow_patterns):
            (cache / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(root / file, cache / file)
        return str(cache)

    monkeypatch.delenv("RAG_CIRCUITS_DATA", raising=False)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "layout", "file", "split"),
    [
        ("hotpotqa", "hub_hotpotqa", "hotpotqa/hotpot_qa/distractor/{}-00000-of-00001.parquet", "validation"),
        (
            "2wikimultihopqa",
            "hub_2wikimultihopqa",
            "framolfese/2WikiMultihopQA/data/{}-0.parquet",
            "validation",
        ),
        ("musique", "musique", "dgslibisey/MuSiQue/musique_ans_v1.0_{}.jsonl", "dev"),
    ],
)
def test_the_hub_gives_one_split(hub, name, layout, file, split):
    write(hub / file.format(split), record(layout))
    write(hub / file.format("train"), record(layout))
    [example], [native] = load_benchmark(name), load_benchmark(name, folder=FIXTURES)
    assert (example.id, example.hops, example.metadata) == (native.id, native.hops, native.metadata)
    assert [p.text for p in example.passages] == [p.text for p in native.passages]


def test_a_folder_for_one_benchmark_leaves_the_hub_on_for_the_others(hub, monkeypatch):
    write(hub / "mine/hotpotqa.jsonl", record("hotpotqa"))
    write(hub / "dgslibisey/MuSiQue/musique_ans_v1.0_dev.jsonl", record("musique"))
    monkeypatch.setenv("RAG_CIRCUITS_DATA", str(hub / "mine"))
    assert len(load_benchmark("hotpotqa")) == len(load_benchmark("musique")) == 1


def test_a_failed_download_says_what_to_do(hub):
    write(hub / "dgslibisey/MuSiQue/renamed.jsonl", record("musique"))
    for name in ("hotpotqa", "musique"):
        with pytest.raises(InputError, match=r"\Acan't download .*set RAG_CIRCUITS_DATA.*\Z"):
            load_benchmark(name)


@real
@pytest.mark.parametrize("name", BENCHMARKS)
def test_real_benchmarks_are_complete(name):
    for example in load_benchmark(name):
        assert example.gold and any(p.supporting for p in example.passages)
        assert example.metadata["n_hops"] >= 1
        assert not any("#1 " in hop.question for hop in example.hops[1:])
