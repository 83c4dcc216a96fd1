"""How the cost of `rag-circuits explain` grows with one answer's passages, its sentences, and blank lines.

The model is tiny and random, so any waste around it shows. The peer is Hugging Face's forward pass over the
same tokens, with the answer's logits. Each case has a logged prompt, and runs with an empty cache.
Loading the model is most of a small case's time, so the same work is also timed with the model loaded.
"""

import io
import json
import os
import statistics
from contextlib import redirect_stdout
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import harness
import pandas as pd
import torch

import rag_circuits as rc
from rag_circuits.cli.main import main
from rag_circuits.core.prompt import Region
from rag_circuits.datasets.chains import make_chains
from rag_circuits.logs.read import read_log
from rag_circuits.models.loading import load_model
from rag_circuits.models.prompts import build_prompt

SIZES = {"passages": (50, 500), "sentences": (20, 200), "blank lines": (100_000, 1_000_000)}


def write_log(path: Path, sizes: dict[str, int]) -> None:
    chains = make_chains("invented", 2)
    facts = cycle(passage.text for chain in chains for passage in chain.passages)
    passages = [f"{n}. {fact}" for n, fact in enumerate(islice(facts, sizes.get("passages", 5)))]
    record = {"question": chains[0].question, "passages": passages, "gold": chains[0].gold}
    record["answer"] = " ".join(islice(facts, sizes.get("sentences", 1)))
    record["prompt"] = "\n".join([*passages, chains[0].question])
    path.write_text("\n" * sizes.get("blank lines", 0) + json.dumps(record))


def explain(log: Path, folder: Path) -> None:
    os.environ["RAG_CIRCUITS_CACHE"] = mkdtemp(dir=log.parent)
    arguments = ["explain", log, "--model", folder, "--device", "cpu", "--dtype", "float32"]
    with redirect_stdout(io.StringIO()):
        assert main([*map(str, arguments), "--out", str(log.parent / "out")]) == 0


def explain_loaded(log: Path, model) -> None:
    os.environ["RAG_CIRCUITS_CACHE"] = mkdtemp(dir=log.parent)
    rc.explain_log(model, log).save(log.parent / "out")


parser = harness.parser(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct")  # lends its tokenizer
parser.add_argument("--rounds", type=int, default=3)
args, rows = parser.parse_args(), []
with TemporaryDirectory() as scratch, torch.no_grad():
    harness.save_tiny_model(tiny := Path(scratch, "tiny"), args.model, window=32_768)
    model, log = load_model(tiny, device="cpu", dtype="float32"), Path(scratch, "log.jsonl")
    for grows, size in [(grows, size) for grows, sizes in SIZES.items() for size in sizes]:
        write_log(log, {grows: size})
        prompt = build_prompt(model.tokenizer, next(read_log(log)))
        logits = len(prompt.positions(Region.ANSWER))
        forward = partial(model.hf, torch.tensor([prompt.ids]), logits_to_keep=logits)
        with harness.peak_memory(model) as memory:
            explain(log, tiny)
        jobs = {"explain": partial(explain, log, tiny), "loaded": partial(explain_loaded, log, model)}
        rounds = harness.take_turns(jobs | {"forward": forward}, args.rounds)
        times = {f"{job}_seconds": statistics.median(r[job] for r in rounds) for job in rounds[0]}
        rows.append(
            {"grows": grows, "size": size, "tokens": len(prompt), **times, "peak_gb": memory["peak"] / 1e9}
        )
harness.save(pd.DataFrame(rows), args.out, "growth", model, model="a tiny random Llama")
