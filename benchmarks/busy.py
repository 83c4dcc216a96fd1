"""`rag-circuits explain` on twelve short answers, alone and beside one other busy process. Linux only.

Goals: at most twice as slow when the machine is busy, and no slower than the peer when it is idle.
The peer is the same command with OpenMP's own default, under which a waiting thread spins for milliseconds.
Each run is the whole command, from an empty cache.
"""

import json
import os
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

import harness
import pandas as pd

from rag_circuits.datasets.labelled import load_edits
from rag_circuits.models.loading import DEFAULT_MODEL, load_model

WAITING = {"ours": {}, "spinning": {"GOMP_SPINCOUNT": "300000"}}


@contextmanager
def busy_process():
    process = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        yield
    finally:
        process.kill()
        process.wait()


def write_log(path: Path) -> None:
    examples = list({example.group: example for example in load_edits("test")}.values())[:12]
    with path.open("w") as log:
        for example in examples:
            passages = [passage.text for passage in example.passages[:3]]
            record = {"question": example.question, "passages": passages, "answer": example.answer}
            print(json.dumps(record), file=log)


def timed(log: Path, model: str, settings: dict[str, str]) -> float:
    with TemporaryDirectory() as folder:
        command = [Path(sys.executable).with_name("rag-circuits"), "explain", log, "--model", model]
        env = os.environ | settings | {"RAG_CIRCUITS_CACHE": f"{folder}/cache"}
        return harness.seconds(lambda: subprocess.check_output([*command, "--out", f"{folder}/out"], env=env))


def main() -> None:
    args = harness.parser(__doc__, DEFAULT_MODEL).parse_args()
    rows = []
    with TemporaryDirectory() as folder:
        log = Path(folder, "log.jsonl")
        write_log(log)
        for machine, load in {"busy": busy_process, "idle": nullcontext}.items():
            for threads, settings in WAITING.items():
                with load():
                    seconds = timed(log, args.model, settings)
                rows.append({"machine": machine, "threads": threads, "seconds": seconds})
    harness.save(pd.DataFrame(rows), args.out, "busy", load_model(args.model))


if __name__ == "__main__":
    main()
