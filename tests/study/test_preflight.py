"""What a run checks and estimates before it starts."""

import json
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import GatedRepoError
from local_server import local_server
from published_sets import published_sets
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


def test_requirements_follow_the_settings():
    def required(profile, experiment, **parameters):
        return requirements_of(plan(profile, only=[f"experiments/{experiment}"], parameters=parameters))

    hosted = required("paper", "injection", endpoint="https://model.invalid/v1")
    assert (hosted.models, hosted.datasets) == ((), ("musique",))
    assert "nq" in required("paper", "structure").datasets  # transcoders are trained on it
    assert "nq" not in required("paper", "structure", transcoders="a/set").datasets
    assert required("paper", "structure").encoders and not required("cpu", "structure").encoders
    assert {"quotesum_dev", "wice_claims"} < set(required("cpu", "verdicts").datasets)
    assert not required("cpu", "verdicts", ragtruth=False).datasets
    assert requirements_of(plan("paper", only=["paper"])) == Requirements()


@pytest.fixture
def github(monkeypatch, empty_cache):
    with published_sets(monkeypatch) as stand_in:
        yield stand_in


def test_a_missing_set_is_named_before_any_notebook_runs(github, tmp_path, capsys):
    del github.repositories["s-nlp/AdaRAGUE"]
    assert main(["reproduce", "--profile", "cpu", "--only", "replay", "--out", str(tmp_path / "o")]) == 1
    [problem] = capsys.readouterr().err.splitlines()
    assert "can't download replay_llama31_8b" in problem
    assert not (tmp_path / "o").exists()


def test_download_fetches_all_that_a_run_reads(github, monkeypatch):
    assert main(["reproduce", "--profile", "cpu", "--only", "replay", "--download"]) == 0
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert unmet(requirements_of(plan("cpu", only=["replay"]))) == []


@pytest.mark.parametrize("options", [{"download": False}, {}])
def test_nothing_is_downloaded_for_a_dry_run_or_one_that_cannot_start(github, options):
    files = () if options else ("absent.jsonl",)
    assert len(unmet(Requirements(datasets=("memerag",), files=files), **options)) == len(files)
    assert not github.asked


def test_the_memory_for_training_transcoders_counts_the_buffer_of_activations():
    config = LlamaConfig(hidden_size=512, intermediate_size=1024, num_hidden_layers=30)
    few, many = (
        memory_of(step, config, torch.float32, "cpu")
        for name in ("smoke", "cpu")
        for step in plan(name, only=["experiments/transcoders"])
    )
    assert many - few > 3e9


def test_every_experiment_has_a_cost_that_grows_with_the_profile():
    small, large = (
        [passes_of(step) for step in plan(name, only=["experiments"]) if step.name != "risk"]  # no model's
        for name in ("smoke", "paper")
    )
    assert all(a < b or a == b == 0 for a, b in zip(small, large, strict=True))


@pytest.mark.parametrize(
    ("address", "message"),
    [("https://judge.invalid/v1", "JUDGE_API_KEY, which is not set"), ("", "has no address")],
)
def test_a_judge_needs_an_address_and_a_key_that_would_be_sent_to_it(monkeypatch, address, message):
    for name in ("JUDGE_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    [problem] = unmet(Requirements(judges=(("judge", address),)))
    assert message in problem


def test_the_judge_is_asked_one_question_on_every_run():
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "Yes"}}
    replies = [(200, {"choices": [choice]}), (404, {"error": {"message": "closed to new users"}})]

    def respond(*_):
        status, body = replies.pop(0)
        return status, {"Content-Type": "application/json"}, json.dumps(body).encode()

    with local_server(respond) as address:
        required = Requirements(judges=(("judge", f"{address}/v1"),))
        assert unmet(required) == []
        [problem] = unmet(required)
    assert "closed to new users" in problem


def test_the_paper_profile_follows_the_papers():
    settings = {step.name: step.settings for step in plan("paper", only=["experiments"])}
    structure = settings["structure"]
    assert (structure["context"], structure["per_class"], structure["questions"]) == ("retrieved", 500, 0)
    assert structure["reasoning_tokens"] == settings["control"]["reasoning_tokens"] > 96
    assert settings["escalation"]["questions"] * len(settings["escalation"]["datasets"]) == 1800
    assert not settings["replay"]["ragtruth"]


def test_two_files_of_questions_with_one_name_are_refused(tmp_path):
    files = (tmp_path / "faq.jsonl", tmp_path / "faq.json")
    for file in files:
        file.write_text('{"question": "Who?", "passages": ["Ann."], "gold": "Ann"}')
    [problem] = unmet(Requirements(files=tuple(map(str, files))))
    assert "2 data sets are named 'faq'" in problem
