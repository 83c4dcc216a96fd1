"""Simulated answers with a planted spike, to check the estimators of PHC and its peak."""

import math
from collections.abc import Callable, Iterable

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri


def simulate_sweeps(
    lengths: Iterable[int],  # the numbers of hops
    questions: int,  # of each length
    *,
    peak: Callable[[int], int] = lambda n: 1,  # from the number of hops to the k of the spike
    spike: float = 0,  # added to PHC, and to the confident-wrong rate, at the peak
    positives: float = 0.3,  # the share of questions that need escalation
    correlation: float = 0.5,  # between a question's confidences
    seed: int = 0,
) -> pd.DataFrame:
    "Synthetic rows with `confidence`, `oracle` and `confident_wrong`, for each question and k."
    rng = np.random.default_rng(seed)
    shape = (2, questions)
    parts = []
    for hops in lengths:
        oracle = rng.random(questions) < positives
        names = [f"{hops}-{number}" for number in range(questions)]
        shared = rng.normal(size=shape) * math.sqrt(correlation)  # the same at every k

        for k in range(hops + 1):
            noise = rng.normal(size=shape) * math.sqrt(1 - correlation)
            sure, risk = shared + noise
            planted = spike if k == peak(hops) else 0
            shift = oracle * math.sqrt(2) * ndtri(0.5 + planted)
            wrong = ndtr(risk) < 0.4 + planted
            columns = {
                "id": names,
                "group": names,
                "hops": hops,
                "k": k,
                "oracle": oracle,
                "confidence": sure + shift,
                "confident_wrong": wrong.astype(float),
            }
            parts.append(pd.DataFrame(columns))
    return pd.concat(parts, ignore_index=True)
