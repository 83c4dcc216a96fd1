"""`rag-circuits index`, on a log and on a corpus."""

import json
from pathlib import Path

import pytest
from tiny_models import random_transcoders

from rag_circuits.circuits.unit_index import UnitIndex
from rag_circuits.cli import index
from rag_circuits.cli.main import main
from rag_circuits.transcoders import files

RECORD = {"question": "Which river?", "passages": ["It is on the Dessel."], "answer": "Dessel"}
FILES = {
    "log.jsonl": json.dumps(RECORD) + "\n" + json.dumps(RECORD | {"answer": "The Aul"}),
    "broken.jsonl": "{\n" + json.dumps(RECORD),
    "corpus.csv": "title,text\nHesby,It is a port.\nTarnwick,It is a town.\n",
    "documents/towns.md": "Hesby is a port.\n\nTarnwick is a town.\n\nLeeds is a city.",
    "neither.jsonl": '{"price": 3}',
}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys, tiny_chat):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(index, "load_quietly", lambda args: tiny_chat)
    Path("documents").mkdir()
    for name, text in FILES.items():
        Path(name).write_text(text)

    def run(arguments):
        status = main(["index", *arguments.split()])
        return status, capsys.readouterr().err.splitlines()

    return run


@pytest.mark.parametrize(
    ("arguments", "texts"),
    [
        ("log.jsonl", 4),
        ("log.jsonl --limit 1", 3),
        ("corpus.csv", 2),
        ("documents", 3),
        ("documents --limit 2", 2),
    ],
)
def test_each_different_text_of_a_log_or_a_corpus_is_indexed(run, tiny_chat, arguments, texts):
    assert run(f"{arguments} --out units.safetensors") == (0, [])
    saved = UnitIndex.load("units.safetensors")
    assert saved.texts == texts
    saved.require_model(tiny_chat)


def test_an_index_of_features_names_its_transcoders(run, tiny_chat, monkeypatch):
    transcoders = random_transcoders(tiny_chat)[1]
    monkeypatch.setattr(files, "load_transcoders", lambda source, model: transcoders)
    assert run("log.jsonl --transcoders coders --out units") == (0, [])
    assert UnitIndex.load("units").transcoders == transcoders.fingerprint


def test_a_broken_record_is_named_and_the_rest_are_indexed(run):
    status, [error] = run("broken.jsonl --out units")
    assert status == 1
    assert "line 1" in error
    assert UnitIndex.load("units").texts == 3


def test_the_index_of_a_private_log_is_private(run):
    Path("log.jsonl").chmod(0o600)
    run("log.jsonl --out units")
    assert Path("units").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("missing.jsonl --out units", "missing.jsonl"),
        ("neither.jsonl --out units", "neither a log"),
        ("log.jsonl --out log.jsonl", "part of the input"),
        ("documents --out documents/towns.md", "part of the input"),
        ("log.jsonl --out documents", "it is a folder"),
    ],
)
def test_a_wrong_call_is_refused_in_one_line_before_the_model_loads(run, monkeypatch, arguments, cause):
    monkeypatch.setattr(index, "load_quietly", lambda args: pytest.fail("loaded the model"))
    status, [error] = run(arguments)
    assert status == 2
    assert cause in error
