"""How long a report of many answers takes to open. Needs Chromium on PATH.

The answers are 100 synthetic ones from a tiny random model, repeated: more than one compressed block holds.
Their traces are real and their verdicts are invented. A third are wrong, and have a circuit of 18 nodes.
"""

import shutil
import statistics
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import harness
import pandas as pd
from playwright.sync_api import sync_playwright

import rag_circuits as rc
from rag_circuits.core.credit import answer_sentences
from rag_circuits.core.diagram import CircuitEdge, CircuitNode, Diagram, Place
from rag_circuits.core.example import Example, Passage
from rag_circuits.core.findings import Check, Diagnosis, Finding, Judged, Risk, Span
from rag_circuits.datasets.chains import make_chains
from rag_circuits.models.loading import Model
from rag_circuits.models.prompts import build_prompt
from rag_circuits.tracing.structure import graph_metrics
from rag_circuits.tracing.trace import trace
from rag_circuits.viewer import page
from rag_circuits.viewer.shown import ShownAnswer, ShownTrace
from rag_circuits.viewer.words import passage_sentences

HEADS = range(1, 5)
OTHER_NODES = ["source"] * 3 + ["cue"] * 7 + ["unit"] * 3


def invented_diagram(example: Example, answer: str) -> Diagram:
    nodes = [CircuitNode(0, "word", answer, "the answer", -5.0, -4.0, Place("answer", 0, len(answer)))]
    edges = []
    for id in HEADS:
        details = tuple(f"Layer {id}, head {head}" for head in range(3))
        nodes.append(CircuitNode(id, "heads", f"3 heads in layer {id}", "copy", -1.0, -0.9, details=details))
        edges.append(CircuitEdge(id, 0, 1 / id, "value"))
    for id, kind in enumerate(OTHER_NODES, len(nodes)):
        number = id % len(example.passages)
        name = example.passages[number].text[id : id + 8]
        place = None if kind == "unit" else Place("text", id, id + 8, number)
        nodes.append(CircuitNode(id, kind, name, f"passage [{number + 1}]", -1 / id, -2 / id, place))
        target = 0 if kind == "unit" else HEADS[id % len(HEADS)]
        edges.append(CircuitEdge(id, target, 1 / id, "look" if kind == "cue" else "value"))
    summary = f"'{answer}' was copied from [1]."
    return Diagram(answer, None, summary, tuple(nodes), tuple(edges), 0.0, "a tiny random Llama")


def explained(model: Model, example: Example, answer: str, wrong: bool) -> ShownAnswer:
    traced = trace(model, build_prompt(model.tokenizer, example), by_token=True, by_sentence=True)
    credit = traced.credit
    shown_trace = ShownTrace(
        credit=credit,
        words=[passage_sentences(credit, number, passage) for number, passage in enumerate(example.passages)],
        sources=traced.sources,
        graph=traced.graph,
        metrics=graph_metrics(traced.graph),
        info={**traced.graph.info, "prompt": "short"},
        stand_in=True,
    )
    check = Check("supported", 0.1)
    if wrong:
        check = Check("unsupported", 0.9, spans=(Span(0, len(answer), answer, "unsupported"),))
    judged = [Judged(0, len(answer), check.verdict, check.risk) for _ in answer_sentences(credit.prompt)]
    finding = Finding("invented" if wrong else "none", "An invented finding.")
    return ShownAnswer(
        example=example,
        answer=answer,
        response=answer,
        diagnosis=Diagnosis(finding, Risk.of(check, judged), check),
        outcome="flagged" if wrong else "sound",
        judged=judged,
        trace=shown_trace,
        diagram=invented_diagram(example, answer) if wrong else None,
    )


def write(path: Path, model: Model, size: int, passages: int, sentences: int) -> None:
    chains = make_chains("invented", 2, n=100)
    texts = cycle(passage.text for chain in chains for passage in chain.passages)
    cards = []
    for number, chain in enumerate(chains):
        context = tuple(Passage(" ".join(islice(texts, sentences))) for _ in range(passages))
        example = replace(chain, passages=context, answer=chain.gold)
        cards.append(explained(model, example, chain.gold, wrong=number % 3 == 0))
    # Each card is rendered once, and then only given its place.
    html = {card: str(page.card_html(card, anchor="PLACE")) for card in cards}
    with patch.object(page, "card_html", lambda card, anchor: html[card].replace("PLACE", anchor, 1)):
        page.write_report(path, islice(cycle(cards), size), title="Synthetic")


# When the first card has been opened, and the browser has shown it.
WATCH = """window.shown = new Promise((done) => new MutationObserver(() => {
  if (!document.querySelector("#cards > [data-live]")) return;
  requestAnimationFrame(() => setTimeout(() => done(performance.now())));
}).observe(document, { childList: true, subtree: true }))"""


def seconds_to_show(address: str, slowdown: float) -> float:
    with sync_playwright() as playwright:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        times = []
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline)
        for _ in range(3):
            tab = browser.new_page()
            tab.context.new_cdp_session(tab).send("Emulation.setCPUThrottlingRate", {"rate": slowdown})
            tab.add_init_script(WATCH)
            tab.goto(address)
            times.append(tab.evaluate("window.shown") / 1000)
            tab.close()
    return statistics.median(times)


parser = harness.parser(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct")  # lends its tokenizer
parser.add_argument("--size", type=int, default=10_000)
parser.add_argument("--slowdown", type=float, default=2.6, help="also time a processor this much slower")
args = parser.parse_args()
rows = []
with TemporaryDirectory() as scratch:
    tiny = Path(scratch, "tiny")
    harness.save_tiny_model(tiny, args.model)
    model = rc.load_model(tiny, device="cpu", dtype="float32")
    reports = {"short": Path(scratch, "short.html"), "long": Path(scratch, "long.html")}
    for report, shape in zip(reports.values(), [(3, 1), (5, 10)], strict=True):
        write(report, model, args.size, *shape)
    for name, report in reports.items():
        about = {"answers": args.size, "passages": name, "megabytes": report.stat().st_size / 1e6}
        opened = {"seconds": report.as_uri(), "to the last answer": f"{report.as_uri()}#answer-{args.size}"}
        for slowdown in (1, args.slowdown):
            times = {name: seconds_to_show(address, slowdown) for name, address in opened.items()}
            rows.append(about | {"slowdown": slowdown} | times)
harness.save(pd.DataFrame(rows), args.out, "report", model, model="a tiny random Llama")
