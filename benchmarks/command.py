"""`rag-circuits explain` as users run it: a process of its own, cached weights, and no cached results.

Goals: the first verdict within 12 seconds, and `--dry-run` within 30% of a log's time and memory.
The first verdict's peer is a script that loads the same model with transformers, and runs it once.
With `--logs verified`, the model answers short questions, and each top passage is checked by removal.
The logs come from RAG_CIRCUITS_DATA. Linux only.
"""

import json
import re
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import harness
import numpy as np
import pandas as pd

from rag_circuits.core.example import Example
from rag_circuits.datasets.labelled import load_ragtruth
from rag_circuits.datasets.questions import load_questions
from rag_circuits.logs.fields import as_record
from rag_circuits.models.hub import fetch_model
from rag_circuits.models.loading import DEFAULT_MODEL, choose_device, load_model
from rag_circuits.models.network import fastest_dtype

PEER = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
folder, dtype, text = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
torch.no_grad()(model)(**AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt"))
"""
OPTIONS = {"first": [], "long": [], "fast": ["--fast"], "unanswered": [], "verified": ["--verify"]}


def examples(log: str) -> Iterable[Example]:
    """The records of a log. None was used to set the estimate's constants, but for the verified ones."""
    if log in ("long", "fast"):
        return list({example.group: example for example in load_ragtruth("qa", "test")}.values())[-24:-12]
    if log == "unanswered":
        return load_questions("hotpotqa", split="test", n=24, passages=4)[12:]
    return load_questions("hotpotqa", split="test", n=580, context="sentences", passages=3)[560:]


def first_verdict(folder: Path, options: list[str]) -> dict[str, Any]:
    passages = [
        "Hesby is a port on the river Aul.",
        "Tarnwick stands on the Dessel. Its bridge is from 1824.",
    ]
    record = {"question": "Which river flows through Tarnwick?", "passages": passages}
    (log := folder / "log.jsonl").write_text(json.dumps(record | {"answer": "The Dessel, bridged in 1842."}))
    peer = [sys.executable, "-c", PEER, fetch_model(options[1]), options[3], log.read_text()]
    jobs = {
        "seconds": lambda: harness.explain(log, options),
        "peer_seconds": lambda: subprocess.run(peer, check=True, capture_output=True),
    }
    return {"answers": 1, **pd.DataFrame(harness.take_turns(jobs, 3)).median()}


def removals(lines: Path) -> dict[str, int]:
    """How many top passages are the one whose removal hurts most: of all, and where one costs 1 nat."""
    found = [json.loads(line) for line in lines.read_text().splitlines()]
    drops = np.array([(max(d := own["verification"]["drops"]), np.argmax(d)) for own in found])
    right = np.array([np.argmax([p["share"] for p in own["passages"]]) for own in found]) == drops[:, 1]
    matter = drops[:, 0] >= 1
    return {"top_right": right.sum(), "matter": matter.sum(), "top_right_where_matter": right[matter].sum()}


def estimated(folder: Path, name: str, options: list[str]) -> dict[str, Any]:
    lines = [json.dumps(as_record(example)) for example in examples(name)]
    (log := folder / "log.jsonl").write_text("\n".join(lines))
    said = harness.explain(log, [*options, "--dry-run"])["printed"]
    [memory], [time] = (re.findall(rf"{label}: +about ([\d.:]+)", said) for label in ("Memory", "Time"))
    seconds = sum(int(part) * 60**n for n, part in enumerate(time.split(":")[::-1]))
    run = harness.explain(log, options)
    row = {"answers": len(lines), "seconds": run["loaded_seconds"], "estimated_seconds": seconds}
    row |= {"peak_gb": run["peak_gb"], "estimated_gb": float(memory)}
    return row | (removals(folder / "explanations.jsonl") if name == "verified" else {})


def main() -> None:
    parser = harness.parser(__doc__, DEFAULT_MODEL)
    parser.add_argument("--logs", nargs="+", choices=OPTIONS, default=list(OPTIONS)[:-1])
    args, rows = parser.parse_args(), []
    dtype = args.dtype or str(fastest_dtype(choose_device(None))).removeprefix("torch.")
    for name in args.logs:
        options = ["--model", args.model, "--dtype", dtype, *OPTIONS[name]]
        with TemporaryDirectory() as folder:
            own = (
                first_verdict(Path(folder), options)
                if name == "first"
                else estimated(Path(folder), name, options)
            )
        rows.append({"log": name} | own)
    model = load_model(args.model, dtype=dtype)  # only now, so that each run had the memory to itself
    harness.save(pd.DataFrame(rows), args.out, f"command_{Path(args.model).name}", model)


if __name__ == "__main__":
    main()
