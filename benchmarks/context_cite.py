"""ContextCite's method (Cohen-Wang et al., 2024) beside our trace, on the sentences of the passages.

It is our own implementation: 64 ablations that each keep a sentence with probability 1/2, and a Lasso
(alpha 0.01) from the standardised masks to the logit of the response's probability, by token. Its passes
reuse whatever the last one read up to their first difference, which the published package does not.
"""

import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import Lasso
from sklearn.preprocessing import StandardScaler

from rag_circuits.core.example import Example
from rag_circuits.core.prompt import Region
from rag_circuits.diagnosis.verify import Remover
from rag_circuits.models.forward import record_prompt
from rag_circuits.models.generation import Response
from rag_circuits.models.loading import Model
from rag_circuits.models.prompts import Style
from rag_circuits.study.blame import REMOVED
from rag_circuits.study.measure import measure
from rag_circuits.tracing.method import Method
from rag_circuits.tracing.trace import trace
from rag_circuits.viewer.words import passage_sentences


def context_cite(remover: Remover, sentences: list[list[int]], tokens: int, ablations: int) -> np.ndarray:
    """A score for each sentence, given as its tokens' positions."""
    kept = np.random.default_rng(0).random((ablations, len(sentences))) < 0.5
    cuts = [[t for own, keep in zip(sentences, row, strict=True) if not keep for t in own] for row in kept]
    log_probs = np.minimum([remover.log_prob(cut) for cut in cuts], -1e-9)
    logits, scaler = log_probs - np.log(-np.expm1(log_probs)), StandardScaler().fit(kept)
    return Lasso(alpha=0.01).fit(scaler.transform(kept), logits / tokens).coef_ / scaler.scale_


def measure_sentences(
    model: Model, examples: Sequence[Example], style: Style, method: Method, ablations: int
) -> pd.DataFrame:
    """For each answer: each method's seconds, and the drops without its top sentences."""

    def measurement(example: Example, response: Response) -> list[dict[str, Any]]:
        start = time.perf_counter()
        trace(model, response.prompt, method)
        row: dict[str, Any] = {"logged_seconds": time.perf_counter() - start}
        tape = record_prompt(model.network, response.prompt, response.tape)
        start = time.perf_counter()
        credit = trace(model, Response(response.prompt, tape=tape), method).credit
        split = [own for j, p in enumerate(example.passages) for own in passage_sentences(credit, j, p)]
        scores = {"trace": np.array([sum(word.share for word in words) for words in split])}
        row["trace_seconds"] = time.perf_counter() - start
        sentences = [[t for word in words for t in word.tokens] for words in split]
        remover, start = Remover(model, response.prompt, tape), time.perf_counter()
        written = len(response.prompt.positions(Region.ANSWER))
        scores["context_cite"] = context_cite(remover, sentences, written, ablations)
        row["context_cite_seconds"] = time.perf_counter() - start
        for name, own in scores.items():
            for k in REMOVED:
                cut = [t for i in np.argsort(-own, kind="stable")[:k] for t in sentences[i]]
                row[f"{name}_drop_{k}"] = remover.whole - remover.log_prob(cut)
        return [row | {"sentences": len(sentences)}]

    settings = {"method": asdict(method), "ablations": ablations, "threads": torch.get_num_threads()}
    parts = [measure("sentences", measurement, model, [example], style, settings) for example in examples]
    rows = pd.concat(parts, ignore_index=True)
    rows.attrs = parts[0].attrs
    return rows
