"""Run notebooks, and fail if any does. With --store, keep their outputs, which is what the site shows.

They share one kernel, since importing the model libraries is most of a notebook's time. It is emptied
before each, which frees the last one's model; nbdev-test would keep them all in memory.
Without --store the outputs are thrown away, so the pages share one small model, loaded once.
"""

import argparse
import os
import sys
import time
from pathlib import Path

import nbformat
from jupyter_client import KernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

from rag_circuits.study.runner import RESET

SLOWEST = 15
SHARE_A_MODEL = """
import rag_circuits.models.loading as loading

def share(load, small="HuggingFaceTB/SmolLM2-135M-Instruct", default=loading.DEFAULT_MODEL):
    model = load(small, dtype="float32")

    def load_model(source=default, **options):
        usual = all(value in (None, "float32") for value in options.values())
        return model if source in (small, default) and usual else load(source, **options)

    return load_model

loading.load_model = share(loading.load_model)
"""


def execute(notebook: nbformat.NotebookNode, kernel: KernelManager) -> None:
    client = NotebookClient(notebook, km=kernel, timeout=1800, record_timing=False, coalesce_streams=True)
    try:
        client.execute()
    finally:
        if client.kc is not None:
            client.kc.stop_channels()


def run(path: Path, kernel: KernelManager, store: bool) -> bool:
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(RESET))
    try:
        execute(notebook, kernel)
    except CellExecutionError as error:
        print(error, file=sys.stderr)
        return False
    if store:
        del notebook.cells[0]
        for cell in notebook.cells:
            if cell.cell_type == "code":  # warnings and progress bars are not kept
                cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
                for output in cell.outputs:  # a widget is dead without its kernel, and its HTML is beside it
                    output.get("data", {}).pop("application/vnd.jupyter.widget-view+json", None)
        notebook.metadata.pop("widgets", None)
        nbformat.write(notebook, path)
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", type=Path, nargs="+", help="notebooks, or folders of them")
    parser.add_argument("--store", action="store_true")
    args = parser.parse_args()
    found = [path for given in args.paths for path in (sorted(given.rglob("*.ipynb")) or [given])]
    paths = [path for path in found if ".ipynb_checkpoints" not in path.parts]
    os.environ |= {"TQDM_DISABLE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    kernel, failed, seconds = KernelManager(), [], {}
    kernel.kernel_spec.argv[:] = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    kernel.start_kernel(extra_arguments=["--IPKernelApp.log_level=CRITICAL"])
    try:
        if not args.store:
            execute(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(SHARE_A_MODEL)]), kernel)
        for path in paths:
            print(path, flush=True)
            start = time.monotonic()
            failed += [] if run(path, kernel, args.store) else [path]
            seconds[path] = time.monotonic() - start
    finally:
        kernel.shutdown_kernel(now=True)
    print("The slowest notebooks:")
    for path in sorted(seconds, key=seconds.get, reverse=True)[:SLOWEST]:
        print(f"{seconds[path]:6.1f} s  {path}")
    for path in failed:
        print(f"FAILED {path}")
    print(f"notebooks: {len(paths) - len(failed)} passed, {len(failed)} failed")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
