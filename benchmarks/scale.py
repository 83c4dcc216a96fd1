"""Time and memory, as a log grows. Linux only.

`rag-circuits explain` runs in a process of its own, with an empty cache, on synthetic chain questions.
The model is tiny and random, so what is measured is everything around it.
"""

import json
import os
import subprocess
import sys
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import harness
import pandas as pd

from rag_circuits.data.chains import make_chains
from rag_circuits.models.loading import load_model

# A process reports its own peak: the one that its parent is told includes the parent's size at the fork.
COMMAND = """
import re, sys, time
from rag_circuits.cli.main import main
assert main(sys.argv[1:]) == 0
print(time.process_time(), re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def write_log(path: Path, size: int) -> None:
    with path.open("w") as log:
        for n, example in enumerate(islice(cycle(make_chains("invented", 2)), size)):
            texts, question = [p.text for p in example.passages[:3]], f"{example.question} ({n})"
            record = {"question": question, "passages": texts, "answer": example.gold, "gold": example.gold}
            print(json.dumps(record | {"prompt": "\n".join([*texts, question])}), file=log)


def run(folder: Path, model: Path, size: int) -> dict[str, float]:
    folder.mkdir()
    write_log(log := folder / "log.jsonl", size)
    arguments = ["explain", log, "--model", model, "--device", "cpu", "--dtype", "float32", "--out", folder]
    environment = os.environ | {"RAG_CIRCUITS_CACHE": str(folder / "cache")}
    printed = subprocess.check_output([sys.executable, "-c", COMMAND, *arguments], env=environment)
    seconds, kilobytes = map(float, printed.split()[-2:])
    row = {"examples": size, "cpu_seconds": seconds, "peak_gb": kilobytes * 1024 / 1e9}
    return row | {"report_mb": (folder / "report.html").stat().st_size / 1e6}


parser = harness.parser(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct")  # lends its tokenizer
parser.add_argument("--sizes", type=int, nargs="+", default=[1000, 10_000])
args = parser.parse_args()
with TemporaryDirectory() as scratch:
    harness.save_tiny_model(tiny := Path(scratch, "tiny"), args.model)
    rows = pd.DataFrame([run(Path(scratch, str(size)), tiny, size) for size in [1, *args.sizes]])
    model = load_model(tiny, device="cpu", dtype="float32")
# The run on one example is the cost of starting.
rows["ms_each"] = 1000 * (rows["cpu_seconds"] - rows["cpu_seconds"][0]) / (rows["examples"] - 1)
harness.save(rows, args.out, "scale", model, model="a tiny random Llama")
