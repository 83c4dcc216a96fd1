"""The reference page says what the code does, and its examples run."""

import inspect
import pydoc
import re
import runpy
from dataclasses import fields
from pathlib import Path

import pytest
from fake_chat import RuleChat, WordEncoder

import rag_circuits as rc
from rag_circuits.explainer.settings import Options

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "nbs/guides/15_reference.qmd").read_text("utf-8")
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(ROOT / "scripts/reference.py"))


def test_the_page_is_what_the_code_gives(script):
    assert script["render"]() == PAGE, "run `python scripts/reference.py`"


def test_a_parameter_with_no_explanation_is_refused(script):
    def ask(
        question: str,  # what was asked
        twice: bool = False,
    ) -> None: ...

    with pytest.raises(ValueError, match="'twice'"):
        script["explanations"](ask)


def test_every_public_name_and_method_has_an_entry_and_an_example():
    assert all(f"## `rc.{name}`" in PAGE for name in rc.__all__)
    for owner in (rc.Explainer, rc.Explanation, rc.Pipeline):
        methods = {name for name, _ in inspect.getmembers(owner, inspect.isfunction) if name[0] != "_"}
        assert not {name for name in methods - {"shown"} if f"### `{name}`" not in PAGE}
    calls = re.findall(r"^`([\w.]+)\(.*\)`$", PAGE, re.MULTILINE)
    assert len(calls) > len(rc.__all__)
    assert not [call for call in calls if not any(call in example for example in EXAMPLES)]


@pytest.mark.parametrize("name", ["explain", "explain_log", "Explainer"])
def test_the_signature_and_the_help_list_every_option(name):
    call = getattr(rc, name)
    parameters = inspect.signature(call).parameters
    assert all(parameters[option.name].default == option.default for option in fields(Options))
    shown = pydoc.render_doc(call, renderer=pydoc.plaintext)
    assert all(f"- `{parameter}`: " in shown for parameter in parameters)


def read_the_passages(request):
    "Stands in for a served model. It is right if it has the passage that names the town."
    text = request.messages[-1][1]
    town = "town" + re.findall(r"\d+", text)[-1]
    return f"So.\nShort answer: {town if f'{town}.' in text else 'nowhere'}"


def test_the_examples_run(tiny_chat_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reader = RuleChat(read_the_passages)
    monkeypatch.setattr(rc.Endpoint, "complete", lambda _, requests: reader.complete(requests))
    monkeypatch.setattr("rag_circuits.retrieval.search.Embedder", lambda name: WordEncoder())

    names = {}
    for example in EXAMPLES:
        exec(example.replace('"HuggingFaceTB/SmolLM2-360M-Instruct"', repr(str(tiny_chat_folder))), names)
    assert (names["why"].cause, names["routed"].answer) == ("contradiction", "town19")
    assert (tmp_path / "change/comparison.html").is_file()
