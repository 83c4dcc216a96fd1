"""Run notebooks in place and keep their outputs, which is what the site shows.

Usage: store_outputs.py PATH..., each a notebook or a folder of them. Warnings and progress bars are not kept.
"""

import os
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def store_outputs(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=None, record_timing=False, coalesce_streams=True).execute()
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    notebook.metadata.pop("widgets", None)
    nbformat.write(notebook, path)


if __name__ == "__main__":
    os.environ |= {"TQDM_DISABLE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    for given in map(Path, sys.argv[1:]):
        for path in sorted(given.glob("**/*.ipynb")) if given.is_dir() else [given]:
            if ".ipynb_checkpoints" not in path.parts:
                print(path, flush=True)
                store_outputs(path)
