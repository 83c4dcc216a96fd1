"""What the speed and memory benchmarks share: a prompt of a given length, a clock, a gauge, and saving."""

import argparse
import contextlib
import ctypes
import gc
import json
import os
import platform
import statistics
import subprocess
import sys
import threading
import time
import venv
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import psutil
import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from rag_circuits.checking.adapters import shipped_adapter
from rag_circuits.core.example import Example
from rag_circuits.datasets.chains import make_chains
from rag_circuits.models.loading import Model
from rag_circuits.models.prompts import build_prompt
from rag_circuits.runs.rows import write_rows

# A process reports its own peak: the one that its parent is told includes the parent's size at the fork.
_COMMAND = """
import json, re, time
from rag_circuits.cli import explain, main
spent = {"loaded": 0, "entailing": 0}
def load(*given, load=explain._load):
    explainer = load(*given)
    from rag_circuits.checking.encoder import Encoder
    from rag_circuits.models import entailment
    def timed(read):
        def wrapped(*given):
            start, found = time.perf_counter(), read(*given)
            spent["entailing"] += time.perf_counter() - start
            return found
        return wrapped
    explainer.load().checker.scorer.load()
    spent["loaded"] = time.perf_counter()
    Encoder.features, entailment.entail = timed(Encoder.features), timed(entailment.entail)
    return explainer
explain._load = load
assert main.main() == 0
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024 / 1e9
seconds = {"loaded_seconds": time.perf_counter() - spent["loaded"], "entailing_seconds": spent["entailing"]}
print(json.dumps(seconds | {"peak_gb": peak}))
"""


def parser(description: str | None, model: str) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    arguments.add_argument("--model", default=model)
    arguments.add_argument("--dtype", choices=["float32", "bfloat16"], help="default: the faster")
    arguments.add_argument("--out", type=Path, default=Path("out/benchmarks"), help="folder for the rows")
    return arguments


def peer_python(environments: Path, package: str, version: str, *more: str) -> Path:
    """The Python of a peer's own environment, which has our version of torch and is made on first use."""
    python = (folder := environments / package) / "bin/python"
    if not any(folder.glob(f"lib/*/site-packages/{package.replace('-', '_')}-{version}.dist-info")):
        venv.create(folder, with_pip=True)
        wanted = [f"torch=={torch.__version__.split('+')[0]}", f"{package}=={version}", *more]
        subprocess.run([python, "-m", "pip", "install", *wanted], check=True)
    return python


def example_of_length(model: Model, tokens: int) -> Example:
    """A synthetic question and its gold answer, with as many passages as fit in `tokens`."""
    chains = make_chains("invented", 2)
    example = replace(chains[0], passages=(), answer=chains[0].gold)
    for passage in cycle(passage for chain in chains for passage in chain.passages):
        longer = replace(example, passages=(*example.passages, passage))
        if len(build_prompt(model.tokenizer, longer)) > tokens:
            break
        example = longer
    while len(build_prompt(model.tokenizer, example)) < tokens:
        example = replace(example, question=f"{example.question} ?")
    return example


def save_tiny_model(folder: Path, tokenizer_of: str, window: int = 2048) -> None:
    """A random Llama that costs almost nothing to run, with a real tokenizer."""
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_of)
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=len(tokenizer), initializer_range=0.3, max_position_embeddings=window, **sizes
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def seconds(work: Callable[[], object]) -> float:
    synchronise = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    synchronise()
    start = time.perf_counter()
    work()
    synchronise()
    return time.perf_counter() - start


def explain(log: Path, options: Sequence[str | Path]) -> dict[str, Any]:
    """Run `rag-circuits explain` in a process of its own, with an empty cache, and write beside the log."""
    command = [sys.executable, "-c", _COMMAND, "explain", log, "--out", log.parent, *options]
    with TemporaryDirectory() as cache:
        env = os.environ | {"RAG_CIRCUITS_CACHE": cache}
        printed = subprocess.check_output(command, env=env, text=True)
    return {"printed": printed, **json.loads(printed.splitlines()[-1])}


def take_turns(jobs: Mapping[str, Callable[[], object]], rounds: int) -> list[dict[str, float]]:
    """Time every job in each round, after one round of warming up. Turns cancel a drifting clock speed."""
    return [{name: seconds(job) for name, job in jobs.items()} for _ in range(rounds + 1)][1:]


def spread(values: list[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "low": min(values), "high": max(values)}


@contextlib.contextmanager
def peak_memory(model: Model) -> Iterator[dict[str, float]]:
    """Fill a dict with the process's or the card's bytes in use `before` the block, and at its `peak`."""
    gc.collect()
    if model.network.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        found = {"before": float(torch.cuda.memory_allocated())}
        yield found
        found["peak"] = torch.cuda.max_memory_allocated()
        return
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # or memory freed earlier would be counted as in use
    process, done = psutil.Process(), threading.Event()
    found = dict.fromkeys(("before", "peak"), float(process.memory_info().rss))

    def watch() -> None:
        while not done.wait(0.01):
            found["peak"] = max(found["peak"], process.memory_info().rss)

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield found
    finally:
        done.set()
        watcher.join()


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines() if Path("/proc/cpuinfo").exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    name, instructions = names[0] if names else platform.processor(), torch.backends.cpu.get_cpu_capability()
    return f"{name} with {instructions}, {torch.get_num_threads()} threads"


def _hardware(model: Model) -> str:
    return torch.cuda.get_device_name() if model.network.device.type == "cuda" else processor()


def rows_path(out: Path, name: str, model: Model) -> Path:
    return out / "{}_{device}_{dtype}.parquet".format(name, **model.identity)


def save(rows: pd.DataFrame, out: Path, name: str, model: Model, /, **more: Any) -> None:
    """Print the rows, and write them under a name that holds the device and the number type."""
    provenance = {**model.identity, "hardware": _hardware(model), "torch": str(torch.__version__), **more}
    provenance["checker"] = shipped_adapter().digest
    write_rows(path := rows_path(out, name, model), rows, provenance)
    print(provenance, rows.to_string(index=False, float_format="{:.3g}".format), f"Rows: {path}", sep="\n")
