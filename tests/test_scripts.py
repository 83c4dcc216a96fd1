import hashlib
import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

ROOT = Path(__file__).parents[1]
NOTEBOOK = new_notebook(
    cells=[
        new_markdown_cell('# Sums: a "toy"\n\n> What is\n> one more?\n\nSome prose.'),
        new_code_cell("# | default_exp core.toy"),
        new_code_cell("# | export\ndef more(n):\n    return n + 1"),
        new_code_cell("# | hide\nhidden = 1"),
        new_code_cell("more(1)"),
    ]
)


def test_the_export_check_finds_edits_and_orphans(tmp_path):
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / "nbs").mkdir()
    nbformat.write(NOTEBOOK, tmp_path / "nbs/toy.ipynb")
    subprocess.run(
        [Path(sys.executable).with_name("nbdev-export"), "--path", "nbs"], cwd=tmp_path, check=True
    )
    command = [sys.executable, ROOT / "scripts/check_export.py"]
    assert subprocess.run(command, cwd=tmp_path).returncode == 0

    (tmp_path / "rag_circuits/core/toy.py").write_text("edited = True")
    (tmp_path / "rag_circuits/orphan.py").touch()
    check = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert check.returncode == 1
    assert "toy.py: differs" in check.stderr
    assert "orphan.py: no notebook" in check.stderr


def test_a_page_shows_exported_source_and_no_directive():
    page = runpy.run_path(str(ROOT / "scripts/quarto_filter.py"))["page"]
    cells = page(json.loads(nbformat.writes(NOTEBOOK)), fold_code=False)["cells"]
    front, module, prose, definition, example = ("".join(cell["source"]) for cell in cells)
    assert front == '---\ntitle: "Sums: a \\"toy\\""\nsubtitle: "What is one more?"\nsearch: false\n---'
    assert "`rag_circuits.core.toy`: [`more`](#api-more)" in module
    assert prose.strip() == "Some prose."
    assert "python\ndef more(n):\n    return n + 1\n" in definition
    assert example == "more(1)"


def script(name):
    return runpy.run_path(str(ROOT / "scripts" / name))


def test_a_page_keeps_a_table_without_the_output_type_that_loads_scripts():
    table = nbformat.v4.new_output("display_data", {"text/html": "<td>```</td>", "text/plain": "a table"})
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("rows", outputs=[table])])
    [cell] = script("quarto_filter.py")["page"](notebook, fold_code=False)["cells"]
    assert cell["outputs"][0]["data"] == {"text/markdown": ["````{=html}\n<td>```</td>\n````"]}


def test_the_link_check_finds_missing_pages_and_anchors(tmp_path):
    links = ["b.html#here", "#", "https://example.org/x", "b.html#gone", "c.ipynb", "../outside.html"]
    (site := tmp_path / "site").mkdir()
    (site / "a.html").write_text("".join(f'<a href="{link}">' for link in links))
    for page in (site / "b.html", tmp_path / "outside.html"):
        page.write_text('<h2 id="here">')
    assert script("check_links.py")["broken_links"](site) == sorted(f"a.html: {link}" for link in links[3:])


def test_the_width_check_finds_a_wide_page_even_in_folded_code(tmp_path):
    wide = '<div style="width: 500px">text</div>'
    (tmp_path / "boxed.html").write_text(f'<div style="overflow-x: auto">{wide}</div>')
    (tmp_path / "folded.html").write_text(f'<body style="margin: 0"><details>{wide}</details>')
    assert script("check_width.py")["wide_pages"](tmp_path) == ["folded.html: 110 pixels too wide"]


def test_a_paper_page_folds_each_cell():
    notebook = new_notebook(cells=[new_code_cell("draw()")])
    [cell] = script("quarto_filter.py")["page"](notebook, fold_code=True)["cells"]
    assert cell["source"] == ["#| code-fold: true\n", "draw()"]


def test_an_article_hides_its_code_and_links_to_built_pages():
    said = nbformat.v4.new_output("display_data", {"text/markdown": "[a](../guides/b.qmd#c)"})
    cells = [new_markdown_cell("## Abstract\n[d](01_e.ipynb)"), new_code_cell("say()", outputs=[said])]
    prose, code = script("quarto_filter.py")["page"](new_notebook(cells=cells), fold_code=True)["cells"]
    assert prose["source"][-1] == "[d](01_e.html)"
    assert "say" not in "".join(code["source"])
    assert code["outputs"][0]["data"] == {"text/markdown": ["[a](../guides/b.html#c)"]}


def test_the_colab_tour_installs_the_package_and_links_to_the_site(tmp_path):
    colab = script("colab.py")
    (tmp_path / "nbs").mkdir()
    (tmp_path / "nbs/index.html").write_text(colab["PLACE"])
    colab["publish"](tmp_path, "team/repo")
    nbformat.validate(tour := nbformat.read(tmp_path / "tour.ipynb", 4))
    assert colab["PLACE"] in nbformat.read(ROOT / "nbs/index.ipynb", 4).cells[0].source
    assert tour.cells[1].source.endswith("git+https://github.com/team/repo")
    assert "(https://team.github.io/repo/nbs/guides/01_logs.html)" in tour.cells[0].source
    assert "![" not in tour.cells[0].source
    assert "github/team/repo/blob/gh-pages/tour.ipynb" in (tmp_path / "nbs/index.html").read_text()


def test_the_readme_and_the_manifest_match_the_committed_rows(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["readme.py", "--check"])
    assert script("readme.py")["main"]() == 0
    manifest = json.loads((ROOT / "data/manifest.json").read_text())
    assert manifest["outputs"] and all(own["rows"] for own in manifest["outputs"].values())
    for name, about in manifest["rows"].items():
        assert hashlib.sha256((ROOT / name).read_bytes()).hexdigest() == about["sha256"], (
            "run `make manifest`"
        )


def test_the_architectures_picture_shows_the_import_contract():
    script = runpy.run_path(str(ROOT / "scripts/architecture.py"))
    assert script["PICTURE"].read_text("utf-8") == script["draw"](), "run `make export`"
