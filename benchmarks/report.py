"""How long a report of many answers takes to open. Needs Chromium on PATH.

The answers are 100 synthetic ones from a tiny random model, repeated: more than one compressed block holds.
"""

import shutil
import statistics
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import harness
import pandas as pd
from playwright.sync_api import sync_playwright

import rag_circuits as rc
from rag_circuits.datasets.chains import make_chains
from rag_circuits.viewer import page


def write(path: Path, model, size: int, passages: int, sentences: int) -> None:
    chains, cards = make_chains("invented", 2, n=100), []
    texts = cycle(passage.text for chain in chains for passage in chain.passages)
    for chain in chains:
        context = [" ".join(islice(texts, sentences)) for _ in range(passages)]
        cards.append(rc.explain(model, chain.question, context, answer=chain.gold, gold=chain.gold))
    # Each card is rendered once, and then only given its place.
    html = {card: str(page.card_html(card, anchor="PLACE")) for card in cards}
    with patch.object(page, "card_html", lambda card, anchor: html[card].replace("PLACE", anchor, 1)):
        page.write_report(path, islice(cycle(cards), size), title="Synthetic")


# When the first graph has been drawn, and the browser has shown it.
WATCH = """window.shown = new Promise((done) => new MutationObserver(() => {
  if (!document.querySelector("#cards svg")) return;
  requestAnimationFrame(() => setTimeout(() => done(performance.now())));
}).observe(document, { childList: true, subtree: true }))"""


def seconds_to_show(address: str, slowdown: float) -> float:
    with sync_playwright() as playwright:
        offline, times = ["--host-resolver-rules=MAP * ~NOTFOUND"], []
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
args, rows = parser.parse_args(), []
with TemporaryDirectory() as scratch:
    harness.save_tiny_model(tiny := Path(scratch, "tiny"), args.model)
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
