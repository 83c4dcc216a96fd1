"""Time and memory, as a log grows. Linux only.

`rag-circuits explain` runs in a process of its own, with an empty cache, on synthetic chain questions.
The model is tiny and random, so what is left after the encoders' time is fixed work. Goal: 40 ms.
"""

import json
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import harness
import pandas as pd

from rag_circuits.datasets.chains import make_chains
from rag_circuits.models.loading import load_model


def write_log(path: Path, size: int) -> None:
    with path.open("w") as log:
        for n, example in enumerate(islice(cycle(make_chains("invented", 2)), size)):
            texts, question = [p.text for p in example.passages[:3]], f"{example.question} ({n})"
            record = {"question": question, "passages": texts, "answer": example.gold, "gold": example.gold}
            print(json.dumps(record | {"prompt": "\n".join([*texts, question])}), file=log)


def run(folder: Path, model: Path, size: int) -> dict[str, float]:
    folder.mkdir()
    write_log(log := folder / "log.jsonl", size)
    found = harness.explain(log, ["--model", model, "--device", "cpu", "--dtype", "float32"])
    del found["printed"]
    return {"examples": size, **found, "report_mb": (folder / "report.html").stat().st_size / 1e6}


parser = harness.parser(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct")  # lends its tokenizer
parser.add_argument("--sizes", type=int, nargs="+", default=[100, 1000])
args = parser.parse_args()
with TemporaryDirectory() as scratch:
    harness.save_tiny_model(tiny := Path(scratch, "tiny"), args.model)
    rows = pd.DataFrame([run(Path(scratch, str(size)), tiny, size) for size in [1, *args.sizes]])
    model = load_model(tiny, device="cpu", dtype="float32")
# The run on one example is the cost of starting.
for name, seconds in {"ms_each": rows["loaded_seconds"], "entailing_ms": rows["entailing_seconds"]}.items():
    rows[name] = 1000 * (seconds - seconds[0]) / (rows["examples"] - 1)
harness.save(rows, args.out, "scale", model, model="a tiny random Llama")
