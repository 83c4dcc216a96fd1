"""A program that follows a release's docs still runs, and the files that the release wrote still open."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest

RELEASES = sorted((Path(__file__).parent / "data/releases").iterdir())


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_the_releases_program_gives_what_it_gave(release):
    pytest.importorskip("dgl")
    found = runpy.run_path(str(release / "program.py"))["results"]()
    expected = json.loads((release / "stored/expected.json").read_text())
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        slack = 0.05 if name == "own detector" else 1e-3  # that one reads a live model
        assert np.allclose(found[name], values, rtol=1e-3, atol=slack), name
