"""The source of an answer where word overlap can't tell the passages apart, beside context-cite and at2.

Goal: for 85% of such answers, the circuit's top passage is the one whose removal hurts the answer most.
Each family of sibling passages gives its first question whose answer, the model's own, ties on overlap.
Every tool starts from the tokens of the prompt and the answer, with the model loaded and nothing cached, and
has the passages as its sources. Times are the process's. Linux only.

With three sources, context-cite's 64 ablations have only 8 distinct masks. Each is run once, which favours
it: as published it takes about 8 times as long. at2 has no published estimator for this model, so its own
trainer fits one to the first question of each development family, which is far less data than its authors
use. The estimator is kept in --envs, beside the peers' environment. Both are made on first use.
"""

import argparse
import json
import os
import subprocess
import sysconfig
import time
import venv
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import groupby, islice
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import harness
import numpy as np
import pandas as pd
from sources import ALSO, WARM_UP

from rag_circuits.circuits.choice import against_rivals
from rag_circuits.circuits.circuit import place_of
from rag_circuits.circuits.findings import CIRCUIT_VERSION, Subject, _positions
from rag_circuits.circuits.reads import read_choice
from rag_circuits.core.credit import response_span
from rag_circuits.core.example import Example
from rag_circuits.core.prompt import Region
from rag_circuits.datasets.siblings import load_siblings
from rag_circuits.diagnosis.verify import Remover
from rag_circuits.explainer.cache import responses
from rag_circuits.models.forward import Tape
from rag_circuits.models.generation import Response
from rag_circuits.models.hub import fetch_model
from rag_circuits.models.loading import Model, load_model
from rag_circuits.models.prompts import Style
from rag_circuits.models.recording import response_tape
from rag_circuits.study.circuits import _shared_words
from rag_circuits.tracing.bases import Neurons

PEERS = {"context-cite": "0.0.4", "at2": "0.0.1"}
Row = dict[str, Any]


def peers_python(folder: Path) -> Path:
    """The Python of the peers' environment. It sees our packages, and holds only those that differ."""
    python = folder / "bin/python"
    if not any(folder.glob(f"lib/*/site-packages/at2-{PEERS['at2']}.dist-info")):
        venv.create(folder, with_pip=True)
        [packages] = folder.glob("lib/*/site-packages")
        (packages / "ours.pth").write_text(sysconfig.get_path("purelib"))
        install = [str(python), "-m", "pip", "install", "--no-compile", "--no-warn-conflicts"]
        subprocess.run([*install, *ALSO, "nltk", "scikit-learn"], check=True)
        pinned = [f"{name}=={version}" for name, version in PEERS.items()]
        subprocess.run([*install, "--no-deps", *pinned], check=True)
    return python


def answered(model: Model, example: Example) -> Subject:
    [(_, response)] = responses(model, [example], Style())
    if not isinstance(response, Response):
        raise response
    return Subject(model, response.prompt, example, response.answer)


def families(split: str) -> list[list[Example]]:
    return [list(family) for _, family in groupby(load_siblings(split), lambda example: example.group)]


def tied_answers(model: Model, split: str) -> Iterator[Subject]:
    """Each family's first answer that shares as many words with a second passage as with the best one."""
    for family in families(split):
        for example in family:
            subject = answered(model, example)
            overlap = _shared_words(subject.answer, example)
            if overlap.count(max(overlap)) > 1:
                yield subject
                break


def passage_positions(subject: Subject) -> list[list[int]]:
    numbers = range(len(subject.example.passages))
    return [subject.prompt.positions(Region.PASSAGE, number) for number in numbers]


def case_of(subject: Subject) -> Row:
    """What a peer is given. The whole answer is one target."""
    answer = response_span(subject.prompt)
    return {
        "ids": subject.prompt.ids[: answer.stop],
        "start": answer.start,
        "sources": passage_positions(subject),
        "sentences": [list(answer)],
    }


def by_circuit(subject: Subject) -> tuple[list[float], Tape]:
    """The credit that the rows which chose the answer took from each passage, and the forward pass."""
    positions = _positions(subject, place_of(subject, None))
    tape = response_tape(subject.model, subject.prompt.select(range(positions.stop)), whole=True)
    choice = against_rivals(tape, subject.model.tokenizer, positions)
    read = read_choice(tape, choice, Neurons, choice.rows.start).flow.sum((0, 1))
    return [float(read[tokens].sum()) for tokens in passage_positions(subject)], tape


def measure(subject: Subject) -> Row:
    """A question's drops, its case for the peers, and the results of the tools that run in this process."""
    example = subject.example
    start = time.process_time()
    scores, tape = by_circuit(subject)
    circuit = {"scores": scores, "cpu_seconds": time.process_time() - start}

    start = time.process_time()
    shared = [float(count) for count in _shared_words(subject.answer, example)]
    overlap = {"scores": shared, "cpu_seconds": time.process_time() - start}

    remover = Remover(subject.model, subject.prompt, tape)
    drops = [remover.drop([number]) for number in range(len(example.passages))]
    return {
        "about": {"id": example.id, "group": example.group, "drop": drops},
        "case": case_of(subject),
        "tools": {"circuit": circuit, "word overlap": overlap},
    }


def our_side(args: argparse.Namespace) -> tuple[list[Row], Row]:
    """Each question as `measure` gives it, and the job of `siblings_side.py`."""
    model = load_model(args.model, device="cpu", dtype=args.dtype)
    warm_up = answered(model, WARM_UP)
    by_circuit(warm_up)
    questions = [measure(subject) for subject in islice(tied_answers(model, args.split), args.questions)]

    cases = [question["case"] for question in questions]
    training = [case_of(answered(model, family[0])) for family in families("development")]
    estimator = f"at2_{Path(args.model).name}_{model.identity['dtype']}.pt"
    job = {
        "dtype": model.identity["dtype"],
        "estimator": str(args.envs / estimator),
        "training": training,
        "warm_up": case_of(warm_up),
        "cases": {"context-cite": cases[: args.context_cite], "at2": cases},
    }
    return questions, job


def peers_side(args: argparse.Namespace, job: Row) -> Row:
    folder = fetch_model(args.model)
    command = [peers_python(args.envs / "siblings"), Path(__file__).with_name("siblings_side.py"), folder]
    env = os.environ | {"HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1", "PYTHONWARNINGS": "ignore"}
    env["TOKENIZER_FILE"] = str(folder / "tokenizer.json")
    return json.loads(subprocess.check_output(command, input=json.dumps(job), env=env, text=True))


def hit(scores: list[float], drops: list[float]) -> float:
    """The chance that the top passage is the one with the largest drop, if ties are broken at random."""
    is_top = np.array(scores) == max(scores)
    return float(is_top[np.argmax(drops)] / is_top.sum())


def summary(rows: pd.DataFrame) -> pd.DataFrame:
    by_tool = rows.assign(hit=list(map(hit, rows["scores"], rows["drop"]))).groupby("tool", sort=False)
    return by_tool.agg(questions=("hit", "size"), hits=("hit", "sum"), cpu_seconds=("cpu_seconds", "median"))


def main() -> None:
    parser = harness.parser(__doc__, "HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--questions", type=int, default=14, help="how many, each from another family")
    parser.add_argument("--context-cite", type=int, default=8, help="how many of them context-cite gets")
    parser.add_argument("--split", choices=["development", "test"], default="test")
    parser.add_argument("--envs", type=Path, default=Path("out/environments"))
    args = parser.parse_args()

    # Our side's process ends before the peers' starts, so one copy of the model is in memory at a time.
    with ProcessPoolExecutor(1, get_context("fork")) as pool:
        questions, job = pool.submit(our_side, args).result()
    peers = peers_side(args, job)
    for tool, results in peers["tools"].items():
        for question, result in zip(questions, results, strict=False):
            question["tools"][tool] = result

    records = []
    for question in questions:
        records += [question["about"] | {"tool": tool} | result for tool, result in question["tools"].items()]
    rows = pd.DataFrame(records, columns=["id", "group", "tool", "scores", "drop", "cpu_seconds"])
    model = load_model(args.model, device="cpu", dtype=job["dtype"])
    about = {
        "split": args.split,
        "circuit": CIRCUIT_VERSION,
        "peers": PEERS,
        "at2_training": peers["training"],
    }
    harness.save(rows, args.out, f"siblings_{Path(args.model).name}", model, **about)
    print(summary(rows).to_string())


if __name__ == "__main__":
    main()
