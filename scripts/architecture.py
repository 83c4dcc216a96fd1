"""Draw nbs/guides/architecture.svg from the layers of the import contract, so that the two can't disagree."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
PICTURE = ROOT / "nbs/guides/architecture.svg"
COLOURS = {"the tool": "#cfe5f4", "the papers": "#fbe6bf", "the engine": "#e6e9ed", "both wings": "#ffffff"}
PACKAGES = {  # each one's wing, and what it holds
    "cli": ("both wings", "one module for each command"),
    "study": ("the papers", "experiments, claims and profiles"),
    "explainer": ("the tool", "one answer's steps, their settings and their cache"),
    "outputs": ("the tool", "a run's files; comparing, gating and publishing runs"),
    "report": ("the papers", "figures and tables"),
    "datasets": ("the papers", "benchmarks, labelled answers and our own sets"),
    "circuits": ("the engine", "a word's circuit, its labels and its widget"),
    "viewer": ("the tool", "cards, reports and drawings, from plain data"),
    "diagnosis": ("the tool", "causes, verifying and repairs"),
    "escalation": ("the engine", "routers and rc.Pipeline"),
    "checking": ("the tool", "verdicts, wrong words and grades"),
    "detection": ("the engine", "the first paper's detectors"),
    "confabulation": ("the engine", "confidence, PHC and fact injection"),
    "retrieval": ("the engine", "corpora and search"),
    "tracing": ("the engine", "the backward pass, graphs and edits"),
    "transcoders": ("the engine", "loading and training them"),
    "models": ("the engine", "prompts, the forward pass, generation and endpoints"),
    "logs": ("the tool", "reading"),
    "language": ("the engine", "words"),
    "stats": ("the engine", "intervals"),
    "runs": ("the engine", "the store"),
    "core": ("the engine", "plain types, with no torch"),
}
WIDTH = 720
ROW = 34
GAP = 5


def box(left: float, top: float, width: float, wing: str, label: str) -> str:
    return (
        f'<rect x="{left:g}" y="{top}" width="{width:g}" height="{ROW - GAP}" rx="5" fill="{COLOURS[wing]}" '
        f'stroke="#8a919c"/><text x="{left + width / 2:g}" y="{top + 19}">{label}</text>'
    )


def row(top: int, cells: list[tuple[str, str]]) -> list[str]:
    width = (WIDTH - GAP) / len(cells)
    return [box(GAP + place * width, top, width - GAP, *cell) for place, cell in enumerate(cells)]


def draw() -> str:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    layers = project["tool"]["importlinter"]["contracts"][0]["layers"]

    shapes = []
    for number, layer in enumerate(layers):
        cells = []
        for name in layer.split(" | "):
            wing, holds = PACKAGES[name]
            cells.append((wing, f'<tspan font-weight="700">{name}</tspan>: {holds}'))
        shapes += row(GAP + number * ROW, cells)
    key_top = (len(layers) + 1) * ROW
    shapes += row(key_top, [(wing, wing) for wing in COLOURS])

    height = key_top + ROW
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" font-size="14" '
        'font-family="system-ui, Helvetica, Arial, sans-serif" text-anchor="middle" fill="#1c222b">'
    )
    background = f'<rect width="{WIDTH}" height="{height}" fill="#fff"/>'
    return "\n".join([opening, background, *shapes, "</svg>\n"])


if __name__ == "__main__":
    PICTURE.write_text(draw(), "utf-8")
