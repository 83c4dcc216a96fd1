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
PAGE_LINK = re.compile(r"(\]\([\w./]+)\.(?:ipynb|qmd)(?=[#)])")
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
    "HTML and figures as Markdown. Quarto would load jQuery from another site, and write no alt text."
    data = output.get("data", {})
    if "text/html" in data:
        raw = "".join(data["text/html"])
    elif "image/png" in data:  # a figure's plain text is its description, or else matplotlib's repr
        text = "".join(data.get("text/plain", ""))
        size = output.get("metadata", {}).get("image/png", {})
        alt = text if text and not text.startswith("<") else "The chart that the code above draws."
        source = "data:image/png;base64," + "".join(data["image/png"]).replace("\n", "")
        alt = re.sub(r'["\\]', "", alt)
        width = f" width={size['width']}" if "width" in size else ""
        return {**output, "data": {"text/markdown": [f'![]({source}){{fig-alt="{alt}"{width}}}']}}
    else:
        return output
    return {**output, "data": {"text/markdown": [fenced("{=html}", raw)]}}


def article_cell(cell: dict) -> dict:
    "A cell without its code. Its links name the built pages, since Quarto would not rewrite them in a PDF."
    if cell["cell_type"] != "code":
        return {**cell, "source": PAGE_LINK.sub(r"\1.html", cell["source"])}

    outputs = []
    for output in cell["outputs"]:
        text = "".join(output.get("data", {}).get("text/markdown", ""))
        if text:
            output = {**output, "data": {"text/markdown": [PAGE_LINK.sub(r"\1.html", text)]}}
        outputs.append(output)
    return {**cell, "source": "#| echo: false\npass", "outputs": outputs}


def front_matter(fields: dict) -> dict:
    lines = [f"{key}: {json.dumps(value, ensure_ascii=False)}\n" for key, value in fields.items()]
    return text_cell(f"---\n{''.join(lines)}---", "raw")


def page(notebook: dict, *, fold_code: bool) -> dict:
    cells = []
    front = {}
    module = None
    names = []
    for cell in notebook["cells"]:
        source = "".join(cell["source"])
        heading = HEADING.match(source)
        if cell["cell_type"] == "markdown" and not cells and heading:
            question = " ".join(line.lstrip("> ") for line in heading["quote"].splitlines())
            fields = {"title": heading["title"], "subtitle": question}
            front = {key: value for key, value in fields.items() if value}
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
            elif fold_code:  # cell by cell, since Quarto ignores this option in a filter's front matter
                source = f"#| code-fold: true\n{source}"
            cell = {**cell, "outputs": [*map(static, cell["outputs"])]}
        cells.append({**cell, "source": source})
    if names and module:
        links = ", ".join(f"[`{name}`](#api-{name})" for name in names)
        cells.insert(0, text_cell(f"::: {{.module}}\nThe source of `rag_circuits.{module}`: {links}\n:::"))
    if any(cell["source"].startswith("## Abstract") for cell in cells):
        cells = [article_cell(cell) for cell in cells]
    if front:
        if module:
            front["search"] = False  # a search for a name should find the reference
        cells.insert(0, front_matter(front))
    return {**notebook, "cells": [{**cell, "source": cell["source"].splitlines(True)} for cell in cells]}


if __name__ == "__main__":
    # Quarto starts a filter in the notebook's folder. The paper is read for its figures, not its code.
    json.dump(page(json.load(sys.stdin.buffer), fold_code=Path.cwd().name == "paper"), sys.stdout)
