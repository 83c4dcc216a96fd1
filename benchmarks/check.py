"""`rc.check` beside one pass of an encoder of LettuceDetect-large's shape, as the context grows. Linux only.

Goals, at about 1,700 tokens of context: 3 times as fast, and a default `explain` in 3 forward passes.
The answers are of knowledge bases that were kept out of training and calibration, about half of them wrong.
Other chunks fill each context to its size. Our time includes choosing evidence and trying corrections.
The peer has random weights, and reads a long context in parts of 4,096 tokens, of which one is timed.
Each tool runs in a process of its own, so that the peak memory is its own. No time includes loading a model.
`explain` is timed on sound and on flagged answers apart, since it draws a circuit for the flagged ones.
"""

import math
import multiprocessing
import os
import re
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

import harness
import pandas as pd
import torch
from transformers import ModernBertConfig, ModernBertForTokenClassification

import rag_circuits as rc
from rag_circuits.checking.checker import Checker
from rag_circuits.checking.translations import nearest_in_meaning
from rag_circuits.datasets.knowledge_bases import development_answers, load_questions
from rag_circuits.language.facts import facts_in, size_of
from rag_circuits.models.entailment import entail
from rag_circuits.models.loading import DEFAULT_MODEL
from rag_circuits.models.network import fastest_dtype
from rag_circuits.models.prompts import build_prompt
from rag_circuits.runs.rows import write_rows
from rag_circuits.study.verdicts import provenance_of

SIZES = (300, 1700, 30_000)
PEER_PART = 4096
CPU = torch.device("cpu")


def examples(count: int, tokens: int) -> list[rc.Example]:
    """Answers whose passages have about this many tokens, with the retrieved ones first to stay."""
    questions = load_questions("train", "abcd")
    others = list(dict.fromkeys(passage for each in questions for passage in each.example.passages))
    filled = []
    for example in development_answers()[-count:]:
        passages = []
        room = tokens
        for passage in [*example.passages, *others]:
            if room > size_of(passage.text) / 2:
                passages.append(passage)
                room -= size_of(passage.text)
        filled.append(replace(example, passages=tuple(passages)))
    return filled


def peak_gb() -> float:
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9


def check(example: rc.Example) -> None:
    rc.check(example.question, example.passages, example.answer, history=example.history, device="cpu")


def load_checker() -> None:
    """Load the encoder, and the small models that some answers call for."""
    passage = "The lounge serves hot meals."
    rc.check("Are meals served?", [passage], passage, device="cpu")
    entail([(passage, "Meals are served.")])
    nearest_in_meaning(facts_in([rc.Passage("Es gibt warme Speisen.")]), "Are meals served?", [])


def ours(count: int) -> list[dict]:
    load_checker()
    rows = []
    for tokens in SIZES:
        times = [harness.seconds(partial(check, example)) for example in examples(count, tokens)]
        rows.append({"tool": "rc.check", "tokens": tokens, "seconds": mean(times), "peak_gb": peak_gb()})
    return rows


@torch.no_grad()
def peer(count: int) -> list[dict]:
    shape = {"hidden_size": 1024, "intermediate_size": 2624, "num_hidden_layers": 28}
    encoder = ModernBertForTokenClassification(ModernBertConfig(num_attention_heads=16, **shape))
    encoder.to(fastest_dtype(CPU)).eval()
    encoder(torch.randint(1000, (1, 64)))
    asked = round(mean(size_of(f"{each.question} {each.answer}") for each in examples(count, 0)))
    rows = []
    for tokens in SIZES:
        parts = math.ceil(tokens / (PEER_PART - asked))
        ids = torch.randint(1000, (1, tokens // parts + asked))
        times = [harness.seconds(partial(encoder, ids)) for _ in range(2 if parts == 1 else 1)]
        rows.append({"tool": "peer", "tokens": tokens, "seconds": parts * mean(times), "peak_gb": peak_gb()})
    return rows


@torch.no_grad()
def explained(count: int, name: str) -> list[dict]:
    model = rc.load_model(name, device="cpu")
    rows = []
    with TemporaryDirectory() as cache:
        os.environ["RAG_CIRCUITS_CACHE"] = cache
        load_checker()
        rc.explain(model, "Who?", ["It was Ada."], answer="Ada")
        for example in examples(count, SIZES[1]):
            start = time.perf_counter()
            why = rc.explain(model, example.question, example.passages, answer=example.answer)
            seconds = time.perf_counter() - start

            ids = torch.tensor([build_prompt(model.tokenizer, example).ids])
            forward_seconds = harness.seconds(partial(model.hf, ids))
            about = {"tool": "explain", "tokens": SIZES[1], "has_circuit": why.diagram is not None}
            rows.append(about | {"seconds": seconds, "forward_seconds": forward_seconds})
    return rows


def main() -> None:
    parser = harness.parser(__doc__, DEFAULT_MODEL)
    parser.add_argument("--answers", type=int, default=6, help="checked at each size")
    parser.add_argument("--explained", type=int, default=4, help="how many are also explained")
    args = parser.parse_args()
    jobs = [
        partial(ours, args.answers),
        partial(peer, args.answers),
        partial(explained, args.explained, args.model),
    ]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        rows = pd.DataFrame(row for job in jobs for row in pool.submit(job).result())
    about = provenance_of(Checker(device="cpu")) | {"hardware": harness.processor(), "traced": args.model}
    write_rows(args.out / f"check_cpu_{about['dtype']}.parquet", rows, about | {"answers": args.answers})
    print(rows.to_string(index=False))


if __name__ == "__main__":
    main()
