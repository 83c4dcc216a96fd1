"""The `cpu` and `paper` profiles run whole from a wheel, with an empty cache, at a tiny size.

Every data set is downloaded from a stand-in, a stand-in is the judge, and the language model is a tiny one.
Only the sizes and the models differ from the profile's own settings.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from answering_model import save_tiny_model
from huggingface_hub.constants import HF_HUB_CACHE
from local_server import local_server
from published_benchmarks import natural_questions, published_benchmarks
from published_sets import adarague, citecheck, published_sets, ragtruth

from rag_circuits.models.hub import ENTAILMENT_MODEL
from rag_circuits.runs.rows import read_rows
from rag_circuits.study.catalogue import ROWS
from rag_circuits.study.preflight import Requirements, fetch, requirements_of
from rag_circuits.study.profiles import plan

ROOT = Path(__file__).parents[1]
ONES = (
    *("ablated", "retuned", "rerouted", "crossed", "shared", "held_out_prompts", "iterated", "cascaded"),
    *("invented", "routed", "cases", "rounds", "multilingual_rounds", "turns", "cited", "epochs"),
)
TWOS = (
    *("questions", "tuned", "lengths", "screened", "label_counts", "edits", "adapted_layers"),
    *("calibrated_long", "tested", "transferred", "per_language"),
)
SIZES = dict.fromkeys(ONES, 1) | dict.fromkeys(TWOS, 2)
SIZES |= {"calibrated": 3, "multilingual_calibrated": 3, "nodes": 8, "planted": 80, "tokens": 2000}
SIZES |= {"skip": 0, "also_skip": 1}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    "A folder that holds the package as its wheel installs it."
    folder = tmp_path_factory.mktemp("installed")
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", folder, ROOT], check=True
    )
    return folder


def judge_says_yes(_path, _body):
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "Yes"}}
    return 200, {"Content-Type": "application/json"}, json.dumps({"choices": [choice]}).encode()


def hub_cache_of_models(folder, steps):
    "A hub cache that has the models and no data set. It keeps the invented sets out of the user's cache."
    required = requirements_of(steps)
    list(fetch(Requirements(encoders=required.encoders, checkers=required.checkers)))
    folder.mkdir()
    for model in Path(HF_HUB_CACHE).glob("models--*"):
        (folder / model.name).symlink_to(model)
    return folder


@pytest.mark.parametrize("profile", ["cpu", "paper"])
def test_every_experiment_and_page_runs(profile, installed, tmp_path, monkeypatch):
    tiny = tmp_path / "tiny"
    rivers = save_tiny_model(tiny)
    steps = plan(profile)
    models = {"model": tiny, "compared": tiny}
    models |= {"base": ENTAILMENT_MODEL.name, "base_revision": ENTAILMENT_MODEL.revision}
    hub_cache = hub_cache_of_models(tmp_path / "hub", steps)

    with (
        published_sets(monkeypatch) as github,
        published_benchmarks(rivers) as hub,
        local_server(judge_says_yes) as judge,
    ):
        # The first two keep some questions out of training, so they need more than those.
        github.repositories["ParticleMedia/RAGTruth"] = ragtruth(training_questions=18)
        github.repositories["xzy-xzy/CiteCheck"] = citecheck(statements=42)
        github.repositories["s-nlp/AdaRAGUE"] = adarague(needless=2)
        github.repositories["nelson-liu/lost-in-the-middle"] = natural_questions(rivers)

        parameters = SIZES | models
        if profile == "paper":
            parameters |= {"per_class": 1, "judge_endpoint": f"{judge}/v1"}
        command = [sys.executable, installed / "bin/rag-circuits", "reproduce", "--profile", profile]
        for name, value in parameters.items():
            command += ["-p", name, str(value)]

        places = {
            "PYTHONPATH": installed,
            "RAG_CIRCUITS_CACHE": tmp_path / "cache",
            "HF_HUB_CACHE": hub_cache,
        }
        environment = os.environ | {name: str(path) for name, path in places.items()} | {"HF_ENDPOINT": hub}
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)

    out = tmp_path / "out" / profile
    for step in steps:
        notebook = json.loads((out / "notebooks" / f"{step.label}.ipynb").read_bytes())
        assert Path(notebook["metadata"]["papermill"]["input_path"]).is_relative_to(installed)
    assert set(read_rows(out / "results/control.parquet")["cut_off"]) == {False}
    silent = [
        name for name, rows in ROWS.items() if not any(any(out.glob(f"results/{each}.*")) for each in rows)
    ]
    assert silent == (["replay"] if profile == "paper" else [])
