import json
import sys
import threading

import nbformat
import pytest
from jupyter_core.utils import run_sync
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook

from rag_circuits.core.errors import InputError, RagCircuitsError
from rag_circuits.runs.rows import ACCESS_LOG, read_access_log
from rag_circuits.study import catalogue, profiles, runner
from rag_circuits.study.profiles import plan
from rag_circuits.study.runner import open_kernel, reproduce

SETTINGS = """
[smoke]
model = 1234
n = 2
[smoke.second]
n = 3
[quick]
results =
"""
DECLARED = """
out = ""
model = "m"  # a comment
n: int = 1
keep = [
    0.5,
]
fast = False
limit = None
"""
EXPERIMENT = """
import sys
from pathlib import Path
from rag_circuits.runs.map import progress
with progress("Counting", n) as advance:
    for _ in range(n):
        advance()
Path(out, "results").mkdir(exist_ok=True)
Path(out, "results", "first.parquet").write_text(ascii([model, n, sys.executable, str(Path.cwd())]));
"""
PAPER = """
from pathlib import Path
Path(out, "figures").mkdir(exist_ok=True)
Path(out, "figures", "source").write_text(results);
"""


def notebook(path, parameters, body="pass"):
    path.parent.mkdir(parents=True, exist_ok=True)
    cells = [new_code_cell(parameters, metadata={"tags": ["parameters"]}), new_code_cell(body)]
    nbformat.write(new_notebook(cells=cells), path)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "settings.ini").write_text(SETTINGS)
    notebook(tmp_path / "nbs/experiments/02_second.ipynb", 'out = ""\nn = 1')
    notebook(tmp_path / "nbs/experiments/01_first.ipynb", DECLARED, EXPERIMENT)
    notebook(tmp_path / "nbs/paper/first.ipynb", 'out = ""\nresults = ""', PAPER)
    monkeypatch.setattr(profiles, "bundled", tmp_path.joinpath)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_each_notebook_gets_what_it_declares_from_the_nearest_layer():
    assert [(step.label, step.parameters) for step in plan("smoke")] == [
        ("experiments/first", {"model": "1234", "n": 2}),
        ("experiments/second", {"n": 3}),
        ("paper/first", {}),
    ]
    assert [step.parameters.get("n") for step in plan("smoke", parameters={"n": "9"})] == [9, 9, None]


@pytest.mark.parametrize(
    ("only", "labels"),
    [
        (["paper", "second"], ["experiments/second", "paper/first"]),
        (["first"], ["experiments/first", "paper/first"]),
        (["experiments/first"], ["experiments/first"]),
        ("paper", ["paper/first"]),
    ],
)
def test_only_selects_and_never_reorders(only, labels):
    assert [step.label for step in plan("smoke", only=only)] == labels


@pytest.fixture
def page(project, monkeypatch):
    "A page that is drawn from the rows of the experiment `first`."
    notebook(project / "nbs/paper/layers.ipynb", 'out = ""\nresults = ""\nbins = 1', PAPER)
    monkeypatch.setitem(catalogue.PAGES, "layers", ("first",))
    monkeypatch.setitem(catalogue.ROWS, "first", ("first",))


@pytest.mark.parametrize(
    ("profile", "only", "parameters", "experiments"),
    [
        ("smoke", ["layers"], {}, []),
        ("smoke", ["layers"], {"bins": 2}, []),
        ("smoke", ["layers"], {"model": "m"}, ["first"]),
        ("quick", ["paper/layers"], {"model": "m"}, ["first"]),
        ("smoke", ["layers", "second"], {}, ["first", "second"]),
        ("smoke", ["layers", "second"], {"results": "."}, ["second"]),
        ("quick", ["layers", "second"], {}, ["second"]),
    ],
)
def test_a_page_brings_its_experiments_when_its_rows_would_change(
    page, profile, only, parameters, experiments
):
    *before, last = plan(profile, only=only, parameters=parameters)
    assert ([step.name for step in before], last.label) == (experiments, "paper/layers")


def test_a_page_is_drawn_from_the_rows_of_the_model_that_was_asked_for(page):
    out = reproduce("quick", only=["layers"], parameters={"model": "another"})
    assert "another" in (out / "results/first.parquet").read_text()
    assert (out / "figures/source").read_text() == str(out / "results")


def test_rows_of_other_experiments_do_not_stand_for_a_pages_own(page, project):
    (project / "results").mkdir()
    (project / "results/second.parquet").touch()
    [step] = plan("smoke", only=["layers"])
    folder, description = runner._rows_to_read(step, project)
    assert folder == "" and "none for the page" in description


@pytest.mark.parametrize(
    ("name", "given", "read"),
    [
        ("keep", "0.8, 1", [0.8, 1.0]),
        ("keep", "[0.8]", [0.8]),
        ("keep", (1, 2), [1.0, 2.0]),
        ("keep", "", []),
        ("fast", "False", False),
        ("fast", "yes", True),
        ("limit", "5", 5),
        ("limit", "all", "all"),
        ("model", "100% [odd], yes", "100% [odd], yes"),
    ],
)
def test_values_take_the_type_of_the_default(name, given, read):
    assert repr(plan("smoke", parameters={name: given})[0].parameters[name]) == repr(read)


def refusal(project, profile="smoke", **options):
    with pytest.raises(InputError) as caught:
        reproduce(profile, **options)
    assert "\n" not in str(caught.value)
    assert not (project / "out").exists()
    return str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"profile": "smok"}, "unknown profile 'smok'; choose from: smoke, quick"),
        ({"only": ["frist"]}, "unknown notebook 'frist'; choose from: experiments, paper, first, second"),
        ({"parameters": {"N": 1}}, "choose from: fast, keep, limit, model, n, results"),
        ({"parameters": {"model": "m"}, "only": ["paper"]}, "unknown parameter 'model'"),
        ({"parameters": {"out": "x"}}, "--out"),
        ({"parameters": {"n": "1.5"}}, "must be a whole number, not '1.5'"),
        ({"parameters": {"n": True}}, "must be a whole number"),
        ({"parameters": {"fast": "maybe"}}, "true or false"),
        ({"parameters": {"model": 3}}, "must be text"),
        ({"parameters": {"keep": "1, x"}}, "must be a number, not 'x'"),
        ({"parameters": {"keep": "[1"}}, "must be a list"),
        ({"parameters": {"results": "nowhere"}}, "not a folder"),
        ({"settings": "none.ini"}, "No such file"),
        ({"out": "settings.ini"}, "can't write to"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(project, options, message):
    assert message in refusal(project, **options)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[smoke]\nmodle = m", "unknown parameter 'modle' in [smoke] of mine.ini"),
        ("[smoke]\nn = many", "'n' in [smoke] of mine.ini must be a whole number"),
        ("[smoke]\n[smoke.second]\nmodel = m", "in [smoke.second] of mine.ini; choose from: n"),
        ("[smoke]\n[smoke.third]", "in [smoke.third] of mine.ini: unknown notebook 'third'"),
        ("[smoke]\n[smok.first]", "refines the profile [smok]"),
        ("[smoke]\nn = 1\nn = 2", "already exists"),
        ("n = 1", "no section headers"),
    ],
)
def test_a_bad_settings_file_is_refused_before_any_work(project, text, message):
    (project / "mine.ini").write_text(text)
    assert message in refusal(project, settings="mine.ini")


@pytest.mark.parametrize(("cell", "message"), [("out = str()", "name = literal"), ("n = 1", "declare 'out'")])
def test_a_bad_parameters_cell_is_refused_before_any_work(project, cell, message):
    notebook(project / "nbs/paper/odd.ipynb", cell)
    assert message in refusal(project)


def test_a_run_uses_this_python_and_draws_from_its_own_rows(project, monkeypatch, capfd):
    spec = project / "jupyter/kernels/python3/kernel.json"
    spec.parent.mkdir(parents=True)
    spec.write_text(json.dumps({"argv": ["no-such-python"], "display_name": "other", "language": "python"}))
    monkeypatch.setenv("JUPYTER_PATH", str(project / "jupyter"))
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    monkeypatch.delenv("PYTEST_CURRENT_TEST")  # ipykernel captures descriptors only outside pytest
    model = 'a "b" \\ 語🙂'

    out = reproduce("smoke", only=["first"], parameters={"model": model}, out="my {run}")

    assert out == project / "my {run}"
    assert (out / "results/first.parquet").read_text() == ascii([model, 2, sys.executable, str(project)])
    assert (out / "figures/source").read_text() == str(out / "results")
    printed, terminal = capfd.readouterr()
    assert "this run's rows" in printed
    assert printed.splitlines()[-1].endswith(str(out / "figures"))
    assert "2/2" in terminal
    assert all(line.startswith("Counting") for line in terminal.splitlines() if line.strip())
    assert nbformat.read(out / "notebooks/experiments/first.ipynb", 4).cells[-1].outputs == []


@pytest.mark.parametrize(("profile", "has_rows"), [("quick", True), ("smoke", False)])
def test_a_paper_drawn_from_the_committed_rows_says_so(project, capsys, profile, has_rows):
    out = project / "out" / profile
    if has_rows:
        (out / "results").mkdir(parents=True)
        (out / "results/first.parquet").touch()
    assert reproduce(profile, only=["paper"]) == out
    assert (out / "figures/source").read_text() == ""
    assert "drawn from the committed reference rows" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("body", "cause"),
    [("raise ValueError('no\\nmodel')", "ValueError: no model"), ("import os; os._exit(1)", "process died")],
)
def test_a_failing_notebook_names_its_cause_and_its_copy(project, body, cause):
    notebook(project / "nbs/experiments/02_second.ipynb", 'out = ""\nn = 1', body)
    with pytest.raises(RagCircuitsError, match=cause) as caught:
        reproduce("smoke", only=["second", "paper"])
    copy = project / "out/smoke/notebooks/experiments/second.ipynb"
    assert copy.is_file()
    assert str(copy) in str(caught.value)
    assert not (project / "out/smoke/figures").exists()


DRAWING = """
import pandas as pd
from rag_circuits.runs.rows import log_access, read_rows, write_rows
assert "left_over" not in globals()
left_over = True
write_rows(rows := f"{out}/results/NAME.parquet", pd.DataFrame({"x": [1]}), {"revision": "r"})
read_rows(rows)
log_access("saved", f"{out}/tables/NAME.csv")
"""


def test_saving_a_table_and_loading_rows_are_logged(project, monkeypatch):
    from rag_circuits.report.notebook import save_table
    from rag_circuits.study.results import load_results

    monkeypatch.setenv(ACCESS_LOG, str(project / "log"))
    save_table(load_results("", "cases")[["id"]], project, "one")
    events = [(event, path.name) for event, path in read_access_log(project / "log")]
    assert events == [("read", "cases.parquet"), ("saved", "one.csv"), ("saved", "one.tex")]


def test_the_manifest_ties_each_table_to_its_rows_and_outlasts_a_partial_run(project, monkeypatch):
    monkeypatch.setattr(runner, "_cores", lambda: 1)
    for name in ("one", "two"):
        notebook(project / f"nbs/paper/{name}.ipynb", 'out = ""\nresults = ""', DRAWING.replace("NAME", name))
    out = reproduce("smoke", only=["one", "two"])
    before = json.loads((out / "manifest.json").read_text())
    entry = {"notebook": "nbs/paper/two.ipynb", "parameters": {}, "rows": ["results/two.parquet"]}
    assert before["outputs"]["tables/two.csv"] == entry and len(before["outputs"]) == 2
    assert before["rows"]["results/one.parquet"]["provenance"] == {"revision": "r"}
    reproduce("smoke", only=["two"])
    assert json.loads((out / "manifest.json").read_text()) == before and not list(out.glob(".*"))


MEETING = """
import time
from pathlib import Path
Path("NAME.here").touch()
deadline = time.monotonic() + 120
while len(list(Path().glob("*.here"))) < 2:
    assert time.monotonic() < deadline, "the other page never ran beside this one"
    time.sleep(0.05)
"""


def test_pages_run_side_by_side_and_keep_their_own_rows(project, monkeypatch):
    monkeypatch.setattr(runner, "_cores", lambda: 2)
    for name in ("one", "two"):
        body = (DRAWING + MEETING).replace("NAME", name)
        notebook(project / f"nbs/paper/{name}.ipynb", 'out = ""\nresults = ""', body)
    outputs = json.loads((reproduce("smoke", only=["one", "two"]) / "manifest.json").read_text())["outputs"]
    assert {name: outputs[f"tables/{name}.csv"]["rows"] for name in ("one", "two")} == {
        "one": ["results/one.parquet"],
        "two": ["results/two.parquet"],
    }


def test_a_failure_in_another_kernel_is_raised(monkeypatch):
    monkeypatch.setattr(runner, "_cores", lambda: 2)
    both = threading.Barrier(2, timeout=60)

    def work(kernel, item):
        both.wait()
        if kernel is not first:
            raise RagCircuitsError("from the other kernel")

    with open_kernel() as first, pytest.raises(RagCircuitsError, match="other kernel"):
        runner.parallel_pages(first, [1, 2], work)


def test_an_open_notebook_shows_the_bar_in_its_cell_and_keeps_none_of_it(monkeypatch):
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    code = "from rag_circuits.runs.map import progress\nwith progress('Counting', 1) as step:\n    step()"
    messages = []
    with open_kernel() as kernel:
        client = NotebookClient(new_notebook(), km=kernel)
        with client.setup_kernel():
            run_sync(client.kc.execute_interactive)(
                code, allow_stdin=True, output_hook=messages.append, timeout=60
            )
    shown = [message["content"]["data"] for message in messages if "display_data" in message["msg_type"]]
    assert "1/1" in shown[-2]["text/plain"]
    assert shown[-1] == {}
    assert not any(message["msg_type"] == "stream" for message in messages)
