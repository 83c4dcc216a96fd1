"""Both gates, from the log to the exit status, on later runs of four questions that must not pass."""

import shutil
from pathlib import Path

import pytest

from rag_circuits.cli.main import main

CASES = Path(__file__).parents[1] / "data/cases/gates"
BAD = sorted(file.name for file in CASES.iterdir() if file.name != "good.jsonl")


@pytest.fixture(scope="module")
def explain(tiny_chat_folder):
    def explain(name, out):
        model = ["--model", str(tiny_chat_folder), "--device", "cpu", "--dtype", "float32", "--fast"]
        return main(["explain", str(CASES / name), "--out", str(out), "--max-flagged", "0.1", *model])

    return explain


@pytest.fixture(scope="module")
def good(explain, tmp_path_factory):
    folder = tmp_path_factory.mktemp("good")
    assert explain("good.jsonl", folder) == 0
    return folder


def test_a_good_run_passes_against_itself(good):
    assert main(["compare", str(good), str(good), "--fail-if-worse"]) == 0


@pytest.mark.parametrize("name", BAD)
def test_a_bad_run_fails_even_in_a_folder_that_held_a_good_one(explain, good, tmp_path, name):
    later = shutil.copytree(good, tmp_path / "later")
    assert explain(name, later) == (0 if name == "three_missing.jsonl" else 3)
    assert main(["compare", str(good), str(later), "--fail-if-worse"]) == 3
    assert main(["compare", str(good), str(later), "--fail-if-worse", "--only-if-sure"]) == 3
