"""Quarto's ipynb filter: a notebook on standard input, its page on standard output.

nbdev's own filter runs the exported cells to document them, and hides their source. Our notebooks teach by
their code, so this one shows the source, and runs nothing.
"""

import ast
import json
import re
import sys
from pathlib import Path

DIRECTIVE = re.compile(r"^#\s*\|\s*(default_exp|export[is]?|hide)\b(?!:)[ \t]*(.*)\n?", re.MULTILINE)
HEADING = re.compile(r"\s*# (?P<title>.+)\n*(?P<quote>(?:>.*\n?)*)")
FOLDED = "#| code-fold: true\n#| code-summary: Imports\n"


def text_cell(source: str, kind: str = "markdown") -> dict:
    return {"cell_type": kind, "metadata": {}, "source": source}


def statements(source: str) -> list[ast.stmt]:
    try:
        return ast.parse(source).body
    except SyntaxError:  # IPython's magics
        return []


def only_imports(source: str) -> bool:
    body = [
        inner
        for node in statements(source)
        for inner in (node.body if isinstance(node, ast.If) and not node.orelse else [node])
    ]  # looking inside `if TYPE_CHECKING:`
    return bool(body) and all(isinstance(node, ast.Import | ast.ImportFrom) for node in body)


def public_names(source: str) -> list[str]:
    names = []
    for node in statements(source):
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name):
                names.append(name)
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
                names.append(name)
    return [name for name in names if not name.startswith("_")]


def fenced(language: str, text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def definition(source: str, names: list[str]) -> dict:
    "Exported source, marked as such, with an anchor for each name."
    anchors = "".join(f'<span id="api-{name}"></span>' for name in names)
    return text_cell(f"::: {{.exported}}\n{fenced('{=html}', anchors)}\n\n{fenced('python', source)}\n:::")


def static(output: dict) -> dict:
    "HTML as a raw block. For an HTML output, Quarto would load jQuery and RequireJS from another site."
    if "text/html" not in output.get("data", {}):
        return output
    return {**output, "data": {"text/markdown": [fenced("{=html}", "".join(output["data"]["text/html"]))]}}


def page(notebook: dict, *, fold_code: bool) -> dict:
    cells, front, module, names = [], {}, None, []
    for cell in notebook["cells"]:
        source = "".join(cell["source"])
        if cell["cell_type"] == "markdown" and not cells and (heading := HEADING.match(source)):
            question = " ".join(line.lstrip("> ") for line in heading["quote"].splitlines())
            front = {"title": heading["title"], "subtitle": question, "code-fold": fold_code}
            source = source[heading.end() :]
        elif cell["cell_type"] == "code":
            directives = dict(DIRECTIVE.findall(source))
            source = DIRECTIVE.sub("", source).strip()
            module = directives.get("default_exp", module)
            if "hide" in directives or not source:
                continue
            if only_imports(source):
                if cells and cells[-1]["source"].startswith(FOLDED):
                    source = f"{cells.pop()['source']}\n\n{source}"
                else:
                    source = FOLDED + source
            elif any(name.startswith("export") for name in directives):
                new = [name for name in dict.fromkeys(public_names(source)) if name not in names]
                names += new
                cells.append(definition(source, new))
                continue
            cell = {**cell, "outputs": [*map(static, cell["outputs"])]}
        cells.append({**cell, "source": source})
    if names and module:
        links = ", ".join(f"[`{name}`](#api-{name})" for name in names)
        cells.insert(0, text_cell(f"::: {{.module}}\n`rag_circuits.{module}`: {links}\n:::"))
    if front:
        fields = "".join(
            f"{key}: {json.dumps(value, ensure_ascii=False)}\n" for key, value in front.items() if value
        )
        cells.insert(0, text_cell(f"---\n{fields}---", "raw"))
    return {**notebook, "cells": [{**cell, "source": cell["source"].splitlines(True)} for cell in cells]}


if __name__ == "__main__":
    # Quarto starts a filter in the notebook's folder. The paper is read for its figures, not its code.
    json.dump(page(json.load(sys.stdin.buffer), fold_code=Path.cwd().name == "paper"), sys.stdout)
