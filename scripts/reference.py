"""Write the reference page from the code.

reference.qmd.jinja holds the page's prose and examples. Every signature, parameter and flag is read from the
library, so a parameter that the code does not explain is an error here.
"""

import inspect
import pkgutil
import re
from argparse import SUPPRESS, Action, ArgumentParser
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

from fastcore.docments import docments
from jinja2 import StrictUndefined, Template

from rag_circuits.cli.arguments import make_parser
from rag_circuits.explainer.settings import Options

TEMPLATE = Path(__file__).with_name("reference.qmd.jinja")
PAGE = Path(__file__).parents[1] / "nbs/guides/15_reference.qmd"
OPTIONS = {field.name for field in fields(Options)}
LONGEST_DEFAULT = 50  # characters; a longer value is a table or an object, which reads badly

# Parameters whose names say enough in the code, and so have no comment there.
UNCOMMENTED = {
    "check": {"question": "what was asked", "answer": "the answer to check"},
    "Passage": {"text": "its text", "title": "its title", "metadata": "any other fields, which are kept"},
    "Example": {
        "id": "the record's id",
        "question": "what was asked",
        "passages": "what was retrieved",
        "gold": "the right answer",
        "hops": "a benchmark's steps toward the right answer",
        "history": "the earlier turns of the conversation",
        "metadata": "the record's other fields",
    },
    "Endpoint": {"retries": "how many more times a request that fails is tried"},
    "Pipeline.answer": {"question": "what is asked"},
    "Pipeline.fit": {
        "examples": "`rc.Example` objects, each with a question and its gold answer",
        "rate": "the largest share of questions to escalate; by default the pipeline's",
        "seed": "for the router's training",
    },
}


def _is_public(name: str) -> bool:
    return name != "self" and not name.startswith("_")


def explanations(call: Callable[..., Any]) -> dict[str, str]:
    """What each parameter is, from its annotation or the comment beside it. Raises if one has neither."""
    defined = call.__init__ if inspect.isclass(call) and not is_dataclass(call) else call
    comments = docments(defined)
    annotations = inspect.get_annotations(defined)

    explained = {}
    for name in filter(_is_public, inspect.signature(call).parameters):
        annotation = annotations.get(name)
        if get_origin(annotation) is Annotated:
            explained[name] = get_args(annotation)[1]
        elif name in annotations or name not in OPTIONS:  # the options have a table of their own
            explained[name] = comments.get(name) or UNCOMMENTED.get(call.__qualname__, {}).get(name)
            if not explained[name]:
                raise ValueError(f"the parameter {name!r} of {call.__qualname__} has no explanation")
    return explained


def _default(parameter: inspect.Parameter) -> str:
    written = repr(parameter.default).replace("'", '"')
    is_literal = len(written) <= LONGEST_DEFAULT and not written.startswith("<")
    return written if is_literal else "..."


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", r"\|")


def _table(headings: list[str], rows: list[list[str]]) -> str:
    rule = ["---"] * (len(headings) - 1) + ["------"]
    return "\n".join(f"| {' | '.join(map(_cell, row))} |" for row in [headings, rule, *rows])


def parameter_table(call: Callable[..., Any]) -> str:
    parameters = inspect.signature(call).parameters
    rows = []
    for name, explanation in explanations(call).items():
        is_required = parameters[name].default is inspect.Parameter.empty
        default = "required" if is_required else f"`{_default(parameters[name])}`"
        if explanation.startswith("or "):  # the comment goes on from the default beside it
            explanation = f"{_default(parameters[name])} {explanation}"
        rows.append([f"`{name}`", default, explanation])
    return _table(["Parameter", "Default", "Meaning"], rows) if rows else ""


def entry(shown: str, path: str) -> str:
    """The call at `path` in the package, under the name `shown`: its signature, purpose and parameters."""
    call = pkgutil.resolve_name(f"rag_circuits{path}")
    parameters = inspect.signature(call).parameters
    listed = explanations(call)

    written = []
    for name in listed:
        parameter = parameters[name]
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in written:
            written.append("*")
        written.append(name if parameter.default is parameter.empty else f"{name}={_default(parameter)}")
    table = parameter_table(call)
    if parameters.keys() >= OPTIONS:
        written.append("**options")
        table += "\n| `**options` | | any of [the options](#options) |"

    purpose = inspect.getdoc(call).split("\n\n")[0].split(" For example")[0]
    parts = [f"`{shown}({', '.join(written)})`", " ".join(purpose.split()), table]
    return "\n\n".join(filter(None, parts))


def _spelling(flag: Action) -> str:
    if flag.nargs == 0:
        return ", ".join(flag.option_strings)
    value = "{" + ",".join(flag.choices) + "}" if flag.choices else flag.metavar or flag.dest.upper()
    values = " ".join(value) if isinstance(value, tuple) else value
    return f"{', '.join(flag.option_strings)} {values}".strip()


def _commands() -> dict[str, ArgumentParser]:
    [commands] = [action.choices for action in make_parser()._actions if isinstance(action.choices, dict)]
    return commands


def flag_table(command: str) -> str:
    rows = []
    for flag in _commands()[command]._actions:
        if flag.default != SUPPRESS:  # which only --help has
            about = (flag.help % vars(flag)).replace("\\", "\\\\")
            about = re.sub(r"(?<= )--[\w-]+", r"`\g<0>`", about)  # or Quarto prints a dash
            rows.append([f"`{_spelling(flag)}`", about])
    return _table(["Argument", "Meaning"], rows)


def render() -> str:
    template = Template(TEMPLATE.read_text("utf-8"), undefined=StrictUndefined, keep_trailing_newline=True)
    return template.render(
        entry=entry, options=parameter_table(Options), commands=_commands(), flag_table=flag_table
    )


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
