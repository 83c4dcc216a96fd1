"""Time, memory and the report's opening time, as a log grows. Needs Chromium on PATH.

`rag-circuits explain` runs in a process of its own, with an empty cache, on synthetic chain questions.
The model is tiny and random, so what is measured is everything around it.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import harness
import pandas as pd
from playwright.sync_api import sync_playwright
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from rag_circuits.data.chains import make_chains
from rag_circuits.models.loading import load_model

# A process reports its own peak: the one that its parent is told includes the parent's size at the fork.
COMMAND = """
import re, sys, time
from rag_circuits.cli.main import main
assert main(sys.argv[1:]) == 0
print(time.process_time(), re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def save_tiny_model(folder: Path, tokenizer_of: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_of)
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.3, **sizes)).save_pretrained(
        folder
    )
    tokenizer.save_pretrained(folder)


def write_log(path: Path, size: int) -> None:
    with path.open("w") as log:
        for n, example in enumerate(islice(cycle(make_chains("invented", 2)), size)):
            texts, question = [p.text for p in example.passages[:3]], f"{example.question} ({n})"
            record = {"question": question, "passages": texts, "answer": example.gold, "gold": example.gold}
            print(json.dumps(record | {"prompt": "\n".join([*texts, question])}), file=log)


def opening_seconds(report: Path, size: int) -> float:
    """Until the whole file is loaded and its last answer's graph is drawn: the median of three tries."""
    with sync_playwright() as playwright:
        offline, times = ["--host-resolver-rules=MAP * ~NOTFOUND"], []
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline)
        for _ in range(3):
            page, start = browser.new_page(), time.perf_counter()
            page.goto(f"{report.as_uri()}#answer-{size}")
            page.wait_for_selector(f"#answer-{size} svg")
            times.append(time.perf_counter() - start)
            page.close()
    return statistics.median(times)


def run(folder: Path, model: Path, size: int) -> dict[str, float]:
    folder.mkdir()
    write_log(log := folder / "log.jsonl", size)
    arguments = ["explain", log, "--model", model, "--device", "cpu", "--dtype", "float32", "--out", folder]
    environment = os.environ | {"RAG_CIRCUITS_CACHE": str(folder / "cache")}
    printed = subprocess.check_output([sys.executable, "-c", COMMAND, *arguments], env=environment)
    seconds, kilobytes = map(float, printed.split()[-2:])
    row = {"examples": size, "cpu_seconds": seconds, "peak_gb": kilobytes * 1024 / 1e9}
    report = folder / "report.html"
    return row | {"report_mb": report.stat().st_size / 1e6, "opens_in": opening_seconds(report, size)}


parser = harness.parser(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct")  # lends its tokenizer
parser.add_argument("--sizes", type=int, nargs="+", default=[1000, 10_000])
args = parser.parse_args()
with TemporaryDirectory() as scratch:
    save_tiny_model(tiny := Path(scratch, "tiny"), args.model)
    rows = pd.DataFrame([run(Path(scratch, str(size)), tiny, size) for size in [1, *args.sizes]])
    model = load_model(tiny, device="cpu", dtype="float32")
# The run on one example is the cost of starting.
rows["ms_each"] = 1000 * (rows["cpu_seconds"] - rows["cpu_seconds"][0]) / (rows["examples"] - 1)
harness.save(rows, args.out, "scale", model, model="a tiny random Llama")
