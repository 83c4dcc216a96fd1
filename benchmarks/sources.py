"""The source of each sentence of an answer, beside context-cite, lxt (AttnLRP) and flashtrace. Linux only.

Goals, on long answers: 25 times faster than context-cite with 95% of its drop in log-probability when the
top sources are removed, and faster than lxt with all of its drop. The tools take turns on each answer, with
the same model, tokens, number type and threads. Each peer has its own environment, made on first use.
The answers come from RAG_CIRCUITS_DATA. A run that was stopped goes on from the rows in --out.
"""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from itertools import chain, zip_longest
from pathlib import Path
from subprocess import PIPE, Popen
from tempfile import NamedTemporaryFile
from typing import Any

import harness
import numpy as np
import pandas as pd
import torch

from rag_circuits.core.credit import Credit, answer_sentences, response_span
from rag_circuits.core.example import Example, Passage
from rag_circuits.core.prompt import Prompt
from rag_circuits.core.text import overlap
from rag_circuits.datasets.labelled import load_ragtruth
from rag_circuits.datasets.questions import load_questions
from rag_circuits.datasets.transfer import load_cited
from rag_circuits.diagnosis.verify import score_tokens
from rag_circuits.explainer.cache import responses
from rag_circuits.logs.fields import as_record
from rag_circuits.models.forward import Tape
from rag_circuits.models.generation import Response
from rag_circuits.models.hub import fetch_model
from rag_circuits.models.loading import Model, load_model
from rag_circuits.models.prompts import Style, build_prompt
from rag_circuits.study.blame import REMOVED, peer_table
from rag_circuits.viewer.words import passage_sentences

PEERS = {"context-cite": "0.0.4", "lxt": "2.1", "flashtrace": "0.1.1"}
# lxt does not import with transformers 5, nor context-cite with an old datasets.
ALSO = "transformers==4.57.6", "datasets>=3"
WARM_UP = Example("", "Which river?", (Passage("The Aul. It is wide."),), "The Aul.", system="Answer.")


def answers(model: Model, split: str, long: int, cited: int, short: int) -> Iterator[tuple[str, Example]]:
    """RAGTruth's answers, WiCE's claims, and the model's own answers on HotpotQA, in turns."""
    logged = {e.group: e for e in load_ragtruth("qa", "test" if split == "test" else "train")}
    claims = load_cited("wice")[:: 1 if split == "test" else -1]
    skip = 560 if split == "test" else 0  # the first test questions have helped to design the trace
    asked = load_questions("hotpotqa", split=split, n=skip + short, passages=3)[skip:] if short else []
    written = {n: r.text for n, r in responses(model, asked, Style()) if isinstance(r, Response)}
    sets = {
        "long": list(logged.values())[:long],
        "cited": [replace(e, system="Answer from the passages.") for e in claims[:cited]],
        "short": [replace(asked[n], answer=text) for n, text in sorted(written.items())],
    }
    return filter(None, chain(*zip_longest(*([(name, e) for e in own] for name, own in sets.items()))))


def case_of(example: Example, prompt: Prompt) -> dict[str, Any]:
    credit = Credit(prompt, 0, *np.zeros((3, len(prompt))))
    split = [own for j, p in enumerate(example.passages) for own in passage_sentences(credit, j, p)]
    sources = [[t for word in words for t in word.tokens] for words in split]
    places = {"start": response_span(prompt).start, "sources": sources, "sentences": answer_sentences(prompt)}
    return {"record": as_record(example), "ids": prompt.ids, **places}


def ask(tool: Popen[str], case: dict[str, Any]) -> dict[str, Any]:
    assert tool.stdin and tool.stdout
    print(json.dumps(case), file=tool.stdin, flush=True)
    return json.loads(tool.stdout.readline() or sys.exit(f"this failed: {tool.args!s}"))


@torch.no_grad()
def judged(
    model: Model, example: Example, prompt: Prompt, case: dict[str, Any], scores: Sequence[Any]
) -> Iterator[dict[str, float]]:
    """For each tool: the drops without each sentence's top sources, or whether people cite the top one."""
    tape, sources = Tape(model.network, len(prompt)), case["sources"]

    @cache
    def log_prob(sentence: int, removed: frozenset[int]) -> float:
        own, cut = case["sentences"][sentence], {t for j in removed for t in sources[j]}
        ids = [token for t, token in enumerate(prompt.ids[: own[-1] + 1]) if t not in cut]
        return score_tokens(tape, prompt, ids, list(range(-len(own), 0)))

    whole = sum(log_prob(i, frozenset()) for i in range(len(case["sentences"])))
    for own in scores:
        top = np.argsort(-np.array(own), kind="stable").tolist()
        if cited := {each["passage"] for each in example.metadata.get("cited", ())}:
            yield {"cited": float(np.mean([prompt.passage[sources[row[0]][0]] in cited for row in top]))}
        else:
            left = {k: sum(log_prob(i, frozenset(row[:k])) for i, row in enumerate(top)) for k in REMOVED}
            yield {f"drop_{k}": whole - rest for k, rest in left.items()}


def measure(model: Model, example: Example, tools: dict[str, Popen[str]]) -> Iterator[dict[str, Any]]:
    case = case_of(example, prompt := build_prompt(model.tokenizer, example))
    found = {name: ask(tool, case) for name, tool in tools.items()}
    said, given = (
        ["".join(prompt.pieces[t] for t in own) for own in case[k]] for k in ("sentences", "sources")
    )
    found["word overlap"] = {"scores": [[overlap(a, b) for b in given] for a in said]}
    results = judged(model, example, prompt, case, [own.pop("scores") for own in found.values()])
    about = {"id": example.id, "tokens": len(prompt), "sentences": len(said), "sources": len(given)}
    return (about | {"tool": name} | found[name] | own for name, own in zip(found, results, strict=True))


def main() -> None:
    parser = harness.parser(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct")
    for name, count in {"long": 36, "cited": 12, "short": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=count, help="how many such answers")
    parser.add_argument("--split", choices=["dev", "test"], default="test")
    parser.add_argument("--envs", type=Path, default=Path("out/environments"))
    args = parser.parse_args()
    model = load_model(args.model, device="cpu", dtype=args.dtype)
    pythons = dict.fromkeys(["explain", "explain --fast"], Path(sys.executable))
    pythons |= {name: harness.peer_python(args.envs, name, own, *ALSO) for name, own in PEERS.items()}
    side, file = Path(__file__).with_name("sources_side.py"), f"sources_{Path(args.model).name}"
    path = harness.rows_path(args.out, file, model)
    rows = pd.read_parquet(path).to_dict("records") if path.exists() else []
    arguments = [str(fetch_model(args.model)), model.identity["dtype"]]
    env = os.environ | {"HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1", "PYTHONWARNINGS": "ignore"}
    with ExitStack() as stack:
        tools, env["TOKENIZER_FILE"] = {}, stack.enter_context(NamedTemporaryFile()).name
        model.tokenizer.backend_tokenizer.save(env["TOKENIZER_FILE"])
        for name, python in pythons.items():
            started = Popen([python, side, name, *arguments], stdin=PIPE, stdout=PIPE, text=True, env=env)
            tools[name] = stack.enter_context(started)
            ask(tools[name], case_of(WARM_UP, build_prompt(model.tokenizer, WARM_UP)))
        for kind, example in answers(model, args.split, args.long, args.cited, args.short):
            if not any(row["id"] == example.id for row in rows):
                rows += [{"answers": kind} | row for row in measure(model, example, tools)]
                harness.save(pd.DataFrame(rows), args.out, file, model, split=args.split, peers=PEERS)
    print(peer_table(pd.DataFrame(rows)).to_string(index=False))


if __name__ == "__main__":
    main()
