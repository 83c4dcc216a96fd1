"""Quarto's post-render step: write the tour as a notebook that installs the package, and link it to Colab.

Colab opens notebooks from GitHub, so this needs the repository's name in GITHUB_REPOSITORY, which the
workflow has. Without it, it does nothing.
"""

import json
import os
import posixpath
import re
from pathlib import Path

PLACE = '<span id="colab"></span>'  # in the tour's page


def for_colab(tour: dict, repository: str) -> dict:
    owner, _, name = repository.partition("/")

    def absolute(link: re.Match[str]) -> str:
        return f"](https://{owner}.github.io/{name}/{posixpath.normpath(f'nbs/{link[1]}')}.html)"

    cells = []
    for cell in tour["cells"]:
        source = "".join(cell["source"]).replace(PLACE, "")
        if cell["cell_type"] == "code":
            cells.append({**cell, "outputs": [], "execution_count": None})
        else:
            source = re.sub(r"(?m)^!\[.*\n", "", source)  # the picture is a file of the site
            cells.append({**cell, "source": re.sub(r"\]\(([\w/]+)\.(?:ipynb|qmd)\)", absolute, source)})
    install = {"cell_type": "code", "id": "install", "metadata": {}, "outputs": [], "execution_count": None}
    install["source"] = f"%pip install --quiet git+https://github.com/{repository}"
    return {**tour, "cells": [cells[0], install, *cells[1:]]}


def publish(site: Path, repository: str) -> None:
    tour = json.loads(Path(__file__).parents[1].joinpath("nbs/index.ipynb").read_bytes())
    (site / "tour.ipynb").write_text(json.dumps(for_colab(tour, repository), indent=1), encoding="ascii")
    address = f"https://colab.research.google.com/github/{repository}/blob/gh-pages/tour.ipynb"
    page = site / "nbs/index.html"
    link = f'<a href="{address}">Open this tour in Colab</a>.'
    page.write_text(page.read_text(encoding="utf-8").replace(PLACE, link), encoding="utf-8")


if __name__ == "__main__" and os.environ.get("GITHUB_REPOSITORY"):
    publish(Path(os.environ.get("QUARTO_PROJECT_OUTPUT_DIR", "_site")), os.environ["GITHUB_REPOSITORY"])
