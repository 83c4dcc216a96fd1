"""One tool's side of `sources.py`, run in that tool's environment. Linux only.

It reads a case from each line of standard input, and writes a line with the seconds taken, the peak memory,
and a score for each sentence of the answer and each sentence of the passages.
"""

import json
import os
import re
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import numpy as np
import torch

Case = dict[str, Any]
Tool = Callable[[Case], Any]


def by_source(rows: Any, case: Case) -> Any:
    return np.stack([np.asarray(rows)[:, tokens].sum(1) for tokens in case["sources"]], 1)


def pretrained(folder: str, dtype: str, **options: Any) -> tuple[Any, Any]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype), **options)
    # Versions of transformers split a few texts differently, so the peer is given our tokenizer.
    tokenizer = AutoTokenizer.from_pretrained(folder, tokenizer_file=os.environ["TOKENIZER_FILE"])
    return model.requires_grad_(False), tokenizer


def ours(folder: str, dtype: str, *, fast: bool) -> Tool:
    """All of `explain`, with its verdicts, from an empty cache."""
    import rag_circuits as rc
    from rag_circuits.logs.fields import as_example

    explainer = rc.Explainer(folder, device="cpu", dtype=dtype, fast=fast)

    def run(case: Case) -> Any:
        with TemporaryDirectory() as cache:
            os.environ["RAG_CIRCUITS_CACHE"] = cache
            [why] = explainer.explain_records([as_example(case["record"], "1")])
        assert isinstance(why, rc.Explanation), why
        assert why.sources is not None
        assert list(why.credit.prompt.ids) == case["ids"]
        return by_source(why.sources.sentences, case)

    return run


def context_cite(folder: str, dtype: str) -> Tool:
    """Its 64 ablations and its solver. It has no argument for a logged answer, so a subclass supplies one."""
    with mock.patch("nltk.download"):  # it would fetch a sentence splitter, and the sentences are given
        from context_cite import ContextCiter
    model, tokenizer = pretrained(folder, dtype)

    def run(case: Case) -> Any:
        prompt, start = case["ids"][: case["start"]], case["start"]

        class Logged(ContextCiter):
            num_sources, _response_ids = len(case["sources"]), case["ids"][start:]

            def _get_prompt_ids(self, mask: Any) -> list[int]:
                cut = {
                    t for tokens, kept in zip(case["sources"], mask, strict=True) if not kept for t in tokens
                }
                return [token for t, token in enumerate(prompt) if t not in cut]

        find = Logged(model, tokenizer, "", "")._get_attributions_for_ids_range
        return np.stack([find(own[0] - start, own[-1] + 1 - start)[0] for own in case["sentences"]])

    return run


def lxt(folder: str, dtype: str) -> Tool:
    """AttnLRP, with one forward pass, and a backward pass from the logits of each sentence."""
    # Its vision packages are kept out: their wheels fail to import beside some builds of torch.
    hidden: dict[str, Any] = {"torchvision": None, "zennit": None}
    sys.modules.update(hidden)
    from transformers.models.llama import modeling_llama

    sys.modules["torchvision.models"] = mock.MagicMock()
    from lxt.efficient import monkey_patch

    monkey_patch(modeling_llama)
    model, _ = pretrained(folder, dtype)

    def run(case: Case) -> Any:
        ids, start, rows = torch.tensor(case["ids"]), case["start"], []
        inputs = model.get_input_embeddings()(ids[None]).requires_grad_()
        logits = model(inputs_embeds=inputs, use_cache=False, logits_to_keep=len(ids) - start + 1).logits[0]
        for own in map(torch.tensor, case["sentences"]):
            [gradient] = torch.autograd.grad(logits[own - start, ids[own]].sum(), inputs, retain_graph=True)
            rows.append((gradient * inputs.detach()).float().sum(-1)[0])
        return by_source(torch.stack(rows), case)

    return run


def flashtrace(folder: str, dtype: str) -> Tool:
    """Its method for a span, once for each sentence. Its default one is for an answer after reasoning."""
    from flashtrace import FlashTrace

    model, tokenizer = pretrained(folder, dtype, attn_implementation="eager")
    tracer = FlashTrace(model, tokenizer)

    def run(case: Case) -> Any:
        start = case["start"]
        prompt, target = map(tokenizer.decode, (case["ids"][:start], case["ids"][start:]))
        assert tokenizer([prompt, target])["input_ids"] == [case["ids"][:start], case["ids"][start:]]
        spans = [(own[0] - start, own[-1] - start) for own in case["sentences"]]
        return by_source(
            [
                tracer.trace(prompt=prompt, target=target, output_span=s, method="ifr-span").scores
                for s in spans
            ],
            case,
        )

    return run


TOOLS: dict[str, Callable[[str, str], Tool]] = {
    "explain": partial(ours, fast=False),
    "explain --fast": partial(ours, fast=True),
    "context-cite": context_cite,
    "lxt": lxt,
    "flashtrace": flashtrace,
}


def main() -> None:
    name, folder, dtype = sys.argv[1:]
    with redirect_stdout(sys.stderr):
        tool = TOOLS[name](folder, dtype)
        for case in map(json.loads, sys.stdin):
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
            start = time.perf_counter()
            found = {"scores": tool(case).tolist(), "seconds": time.perf_counter() - start}
            [kilobytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
            print(
                json.dumps(found | {"peak_gb": int(kilobytes) * 1024 / 1e9}), file=sys.__stdout__, flush=True
            )


if __name__ == "__main__":
    main()
