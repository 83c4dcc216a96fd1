"""The widget on an invented circuit: its stored output, and a real JupyterLab in Chromium."""

import json
import os
import secrets
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest
from invented_circuits import ANSWER, DIAGRAM, EXAMPLE, FakeCircuit
from nbconvert import HTMLExporter
from playwright.sync_api import expect

from rag_circuits.circuits.widget import CircuitWidget, answer_pieces, changed_words
from rag_circuits.viewer.circuit import diagram_html

ROOT = Path(__file__).parents[2]
CELL = """from invented_circuits import FakeCircuit
from rag_circuits.circuits.widget import CircuitWidget
CircuitWidget(FakeCircuit())"""
PATIENCE = 120  # seconds for JupyterLab to start on a busy machine


def test_an_answer_is_cut_into_whole_words():
    answer = "🎉 It's **1,200.50** 元整, cafe\u0301."
    pieces = answer_pieces(answer)
    words = [text for number, text in pieces if number is not None]
    assert "".join(text for _, text in pieces) == answer
    assert words == ["It's", "1,200.50", "元", "整", "cafe\u0301"]


def test_the_words_that_differ_are_found_in_each_answer():
    assert changed_words("a 10 days", "a 5 days now") == ([range(2, 4)], [range(2, 3), range(9, 12)])
    assert changed_words("gone", "") == ([range(4)], [])


def test_a_stored_output_is_small_and_shows_the_circuit_with_no_kernel(page):
    data, _ = CircuitWidget(FakeCircuit())._repr_mimebundle_()
    assert data["text/html"] == diagram_html(DIAGRAM, EXAMPLE, ANSWER)
    assert len(json.dumps(data)) < 30_000

    cell = nbformat.v4.new_code_cell(CELL, outputs=[nbformat.v4.new_output("display_data", data)])
    html, _ = HTMLExporter(template_name="basic").from_notebook_node(nbformat.v4.new_notebook(cells=[cell]))
    page.set_content(html)
    expect(page.locator(".rcx-node:visible")).to_have_count(len(DIAGRAM.nodes))


@pytest.fixture
def lab(tmp_path):
    "The address of a notebook that makes the widget, in a JupyterLab of its own."
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, tmp_path / "circuit.ipynb")
    token = secrets.token_hex()
    folders = {f"JUPYTER_{name}_DIR": str(tmp_path / name) for name in ("CONFIG", "DATA", "RUNTIME")}
    paths = os.pathsep.join([str(ROOT), str(ROOT / "tests/support")])
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
        "--ServerApp.jpserver_extensions=jupyter_lsp=False",
    ]
    environment = os.environ | folders | {"PYTHONPATH": paths, "JUPYTER_TOKEN": token}
    server = subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], cwd=tmp_path, env=environment)
    try:
        deadline = time.monotonic() + PATIENCE
        while not list(tmp_path.glob("RUNTIME/jpserver-*-open.html")):
            assert server.poll() is None and time.monotonic() < deadline
            time.sleep(0.1)
        port = json.loads((tmp_path / f"RUNTIME/jpserver-{server.pid}.json").read_bytes())["port"]
        yield f"http://127.0.0.1:{port}/lab/tree/circuit.ipynb?token={token}"
    finally:
        server.terminate()
        server.wait()


def test_a_reader_takes_a_circuit_apart_in_jupyterlab(lab, browser):
    page = browser.new_page(viewport={"width": 1200, "height": 1400})
    page.set_default_timeout(PATIENCE * 1000)
    page.goto(lab)
    page.get_by_text("| Idle").wait_for()
    page.locator(".jp-Cell .cm-content").click()
    page.keyboard.press("Shift+Enter")
    widget = page.locator(".rcx-widget")
    widget.locator(".rcx-drawing").wait_for()

    def press(name):
        widget.get_by_role("button", name=name, exact=True).click()
        page.locator(".rcx-widget[aria-busy=false]").wait_for()

    def select(*ids):
        for id in ids:
            widget.locator(f"[data-node='{id}']").click()

    press("Cut the whole circuit")
    expect(widget.locator(".rcx-old mark")).to_have_text("10")
    expect(widget.locator(".rcx-new .rcx-answer")).to_have_text("You can carry over 5 days of leave.")

    select(2)
    expect(widget.locator(".rcx-opened")).to_contain_text("Layer 21, head 0")
    widget.get_by_label("Factor").fill("")
    press("Scale")
    expect(widget.get_by_role("status")).to_contain_text("give a number")
    widget.get_by_label("Factor").fill("3")
    press("Scale")
    expect(widget.locator(".rcx-outcome")).to_contain_text("predicted to change by +6.2, and changed by +3.1")
    expect(widget.locator(".rcx-new")).to_contain_text("the same")

    select(4)
    widget.get_by_label("Name of the group").press_sequentially("<i>dd mad")  # also the notebook's shortcuts
    press("Group")
    expect(widget.get_by_role("status")).to_have_text("a group's nodes must be of one kind")
    select(4, 1)
    press("Group")
    expect(widget.locator(".rcx-node")).to_have_count(len(DIAGRAM.nodes) - 1)
    widget.locator(".rcx-node", has_text="<i>dd mad").click()
    press("Cut")
    expect(widget.locator(".rcx-outcome")).to_contain_text("Cut: <i>dd mad. The word's logit was predicted")
    expect(widget.locator(".rcx-new mark")).to_have_text("5")

    press("of")
    expect(widget.get_by_role("status")).to_have_text("<b>'of'</b> has no circuit")
    press("leave")
    expect(widget.locator(".rcx-story")).to_have_text("No passage feeds 'leave'.")
    words = widget.locator(".rcx-words [data-token]")
    words.nth(3).drag_to(words.nth(1))
    expect(widget.locator(".rcx-story")).to_have_text("No passage feeds 'can carry over'.")
    for _ in range(3):
        press("Back")
    expect(widget.locator(".rcx-node")).to_have_count(len(DIAGRAM.nodes))
    page.close()
