"""The catalogue against the notebooks, and the committed rows against what the `cpu` profile writes."""

import json
import re
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

import pytest

from rag_circuits.checking.adapters import shipped_adapter
from rag_circuits.core.resources import bundled
from rag_circuits.datasets.public import PUBLIC_SETS
from rag_circuits.runs.rows import read_rows
from rag_circuits.study.catalogue import PAGES, ROWS, public_sets_of, rows_behind
from rag_circuits.study.profiles import plan

STEPS = plan("cpu")
EXPERIMENTS = {step.name: step for step in STEPS if step.stage == "experiments"}
COMMITTED = sorted(path.stem for path in bundled("data/results").glob("*.parquet"))
OLDEST_PROMPT = 2  # under version 1 the built-in prompts had other words
NOT_A_SETTING = ("judge", "transcoders")  # the provenance names what was used, and the setting is then empty
FIXED = {"control_factors": {"split": "dev"}}  # by the notebook, whatever its settings
# The setting that says how many questions a file holds, where it is not `questions`.
COUNTED_BY = {
    "agreement_crossed": "crossed",
    "shares": "shared",
    "iterations_*": "iterated",
    "capability_*": "routed",
    "joint_routed_*": "routed",
    "control_factors": "tuned",
    "planted": "planted",
    "verdicts_edits": "edits",
    "verdicts_qa": "tested",
    "verdicts_summary": "transferred",
    "verdicts_data2txt": "transferred",
    "refusals": "turns",
    "sources_*": "cited",
    "diagnosis_edits": "edits",
    # Their sizes follow from several settings.
    **dict.fromkeys(["chains", "routers", "retrieval_tuning", "diagnosis_planted", "diagnosis_real"]),
}


def code_of(step):
    cells = json.loads(step.path.read_bytes())["cells"]
    return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")


def test_every_notebook_is_listed():
    assert set(ROWS) == set(EXPERIMENTS)
    assert set(PAGES) == {step.name for step in STEPS if step.stage == "paper"}
    for name, step in EXPERIMENTS.items():
        assert set(public_sets_of(name, step.settings)) <= set(PUBLIC_SETS)
        assert bool(public_sets_of(name, step.settings)) == ("ragtruth" in step.defaults)


@pytest.mark.parametrize(
    "page", [step for step in STEPS if step.stage == "paper"], ids=lambda step: step.name
)
def test_a_page_lists_the_experiments_whose_rows_it_loads(page):
    calls = re.findall(r"load_(?:results|answers)\(results, ([^)]*)\)", code_of(page))
    for wanted in re.findall(r'"([^"{/]+)"', " ".join(calls)):
        assert any(fnmatchcase(wanted, name) or fnmatchcase(name, wanted) for name in rows_behind(page.name))


def names_written(step):
    "Each name that an experiment may write, with its `*` filled in by one of its settings."
    values = [step.settings.get(key) for key in ("datasets", "prompts", "compared", "others")]
    words = [Path(word).name for listed in values for word in listed or ()] + [str(step.settings.get("hops"))]
    words += [f"{prompt}_{step.settings['also_skip']}" for prompt in step.settings.get("prompts", ())]
    return {pattern.replace("*", word) for pattern in ROWS[step.name] for word in words}


def differences(name, rows, step):
    "What the file says of itself that the notebook's settings would not give."
    about = rows.attrs["provenance"]
    settings = step.settings
    recorded = {**about.get("style", {}), **about.get("method", {}), **about}
    expected = {key: value for key, value in settings.items() if value != "" and key not in NOT_A_SETTING}
    expected |= FIXED.get(name, {})
    if name == "languages_development":
        expected["rounds"] = settings["multilingual_rounds"]
    if name.endswith(f"_{settings.get('also_skip')}"):
        expected["skip"] = settings["also_skip"]
    for key in expected.keys() & recorded.keys():
        if recorded[key] != expected[key]:
            yield f"{key} is {recorded[key]!r}, not {expected[key]!r}"
    if "compared" in settings and about["model"] not in settings["compared"]:
        yield f"{about['model']} is not compared"
    if about.get("dtype", "float32") not in ("float32", "bfloat16"):
        yield f"no one run is in {about['dtype']}"
    if about.get("versions", {}).get("prompt", OLDEST_PROMPT) < OLDEST_PROMPT:
        yield "its prompt is no longer built"

    counter = next((key for pattern, key in COUNTED_BY.items() if fnmatchcase(name, pattern)), "questions")
    if settings.get(counter):
        by_set = rows.groupby("dataset" if "dataset" in rows else "benchmark")
        counts = set(by_set["id"].nunique())
        if counts != {settings[counter]} and not about.get("failed"):
            yield f"it has {counts} questions of a data set, not {settings[counter]}"


@cache
def writers_of(name):
    return [step for step in EXPERIMENTS.values() if name in names_written(step)]


TO_RUN_AGAIN = {  # "Re-run the paper" names it
    "control": "joined from two runs, in two number types",
}


def marks_of(name):
    return [pytest.mark.xfail(strict=True, reason=TO_RUN_AGAIN[name])] if name in TO_RUN_AGAIN else []


@pytest.mark.parametrize("name", [pytest.param(name, marks=marks_of(name)) for name in COMMITTED])
def test_committed_rows_are_those_that_the_cpu_profile_writes(name):
    [step] = writers_of(name)
    rows = read_rows(bundled(f"data/results/{name}.parquet"))
    if step.name == "verdicts" and not name.startswith("sources_"):  # only the sources use its `model`
        rows.attrs["provenance"].pop("model")
    assert list(differences(name, rows, step)) == []


WITH_VERDICTS = ("checker_", "verdicts_", "refusals", "diagnosis_", "repair_")


@pytest.mark.parametrize("name", [name for name in COMMITTED if name.startswith(WITH_VERDICTS)])
def test_committed_verdicts_are_those_of_the_checker_that_ships(name):
    rows = read_rows(bundled(f"data/results/{name}.parquet"))
    assert rows.attrs["provenance"]["checker"] == shipped_adapter().digest


def test_rows_from_other_settings_are_told_apart():
    [step] = plan(
        "cpu", only=["experiments/blame"], parameters={"skip": 0, "questions": 7, "target": "answer"}
    )
    rows = read_rows(bundled("data/results/blame_short.parquet"))
    assert len(list(differences("blame_short", rows, step))) == 3
    assert not writers_of("blame_reasoning")


def test_every_benchmarks_rows_have_a_script_that_saves_them():
    scripts = "\n".join(path.read_text("utf-8") for path in Path(__file__).parents[2].glob("benchmarks/*.py"))
    for path in bundled("data/results/benchmarks").glob("*.parquet"):
        about = read_rows(path).attrs["provenance"]
        name, device, dtype = path.stem.rsplit("_", 2)
        assert (about["device"], about["dtype"]) == (device, dtype)
        stem = name.removesuffix(Path(about["model"]).name)
        assert re.search(rf'"{stem}("|{{|_{device}_)', scripts), path.name
