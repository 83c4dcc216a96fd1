"""What a run checks and estimates before it starts."""

from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import GatedRepoError
from transformers import LlamaConfig

from rag_circuits.cli.main import main
from rag_circuits.study.preflight import Requirements, memory_of, passes_of, requirements_of, unmet
from rag_circuits.study.profiles import plan


@pytest.fixture
def gated(monkeypatch):
    def refuse(url):
        raise GatedRepoError(url, response=SimpleNamespace(headers={}, request=None))

    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", refuse)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *args, **options: [])
    monkeypatch.delenv("JUDGE_API_KEY", raising=False)
    monkeypatch.delenv("RAG_CIRCUITS_DATA", raising=False)


@pytest.mark.parametrize("dry", [["--dry-run"], []])
def test_a_gated_model_and_a_missing_key_stop_a_run_before_any_work(gated, capsys, tmp_path, dry):
    status = main(
        ["reproduce", "--profile", "paper", "--only", "structure", "--out", str(tmp_path / "o"), *dry]
    )
    out, err = capsys.readouterr()
    assert status == 1 and "Llama-3-8B-Instruct is gated" in err and "JUDGE_API_KEY" in err
    assert not (tmp_path / "o").exists() and ("16.1 GB" in out and "Time:" in out) == bool(dry)


def test_requirements_follow_the_settings(gated, tmp_path, monkeypatch):
    hosted = {"endpoint": "http://localhost:1/v1", "judge_endpoint": "http://localhost:2/v1"}
    required = requirements_of(plan("paper", only=["experiments/injection"], parameters=hosted))
    assert (required.models, required.judges, required.benchmarks) == ((), (), ("musique",))
    monkeypatch.setenv("RAG_CIRCUITS_DATA", str(tmp_path))
    assert any("holds no musique file" in problem for problem in unmet(required))
    assert not list(unmet(requirements_of(plan("paper", only=["paper"]))))


def test_the_memory_for_training_transcoders_counts_the_buffer_of_activations():
    config = LlamaConfig(hidden_size=512, intermediate_size=1024, num_hidden_layers=30)
    few, many = (
        memory_of(step, config, torch.float32, "cpu")
        for name in ("smoke", "cpu")
        for step in plan(name, only=["transcoders"])
        if step.stage == "experiments"
    )
    assert many - few > 3e9


def test_every_experiment_has_a_cost_that_grows_with_the_profile():
    small, large = (
        [passes_of(step) for step in plan(name, only=["experiments"]) if step.name != "risk"]  # no model's
        for name in ("smoke", "paper")
    )
    assert all(a < b or a == b == 0 for a, b in zip(small, large, strict=True))


@pytest.mark.parametrize(
    ("address", "variable", "message"),
    [
        ("https://judge.invalid/v1", "JUDGE_API_KEY", None),
        ("https://judge.invalid/v1", "OPENAI_API_KEY", "JUDGE_API_KEY, which is not set"),
        ("https://api.openai.com/v1", "OPENAI_API_KEY", None),
        ("", "JUDGE_API_KEY", "has no address"),
    ],
)
def test_a_judge_needs_a_key_that_would_be_sent_to_it(monkeypatch, address, variable, message):
    for name in ("JUDGE_API_KEY", "OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, "key")
    found = list(unmet(Requirements((), (), (), False, (("judge", address),))))
    assert [message in line for line in found] == ([True] if message else [])


def test_two_files_of_questions_with_one_name_are_refused(tmp_path):
    files = (tmp_path / "faq.jsonl", tmp_path / "faq.json")
    for file in files:
        file.write_text('{"question": "Who?", "passages": ["Ann."], "gold": "Ann"}')
    [problem] = unmet(Requirements((), (), (), False, (), tuple(map(str, files))))
    assert "2 data sets are named 'faq'" in problem
