"""From planted rows to the second paper's verdicts."""

import numpy as np
import pandas as pd
import pytest

from rag_circuits.confabulation.phc import simulate_sweeps
from rag_circuits.study.results import save_results
from rag_circuits.study.second_paper import models_table, second_paper_claims


def answers(spike, any_line):
    "Rows whose PHC rises by `spike` with the first fact, or with `any_line`, with an irrelevant one too."
    sweep = simulate_sweeps([3], 300, spike=spike, correlation=0.7)
    sweep["specificity"] = sweep["confidence"].rank(pct=True)
    none, one = (sweep[sweep["k"] == k] for k in (0, 1))
    blurred = one.assign(specificity=one["specificity"] + np.random.default_rng(1).normal(0, 0.05, len(one)))
    arms = {"gold": sweep, "irrelevant": blurred if any_line else none.assign(k=1)}
    arms |= {arm: none.assign(k=np.nan) for arm in ("vanilla", "direct", "closed")}
    rows = pd.concat([own.assign(arm=arm) for arm, own in arms.items()], ignore_index=True)
    rows["f1"] = ((rows["arm"] == "direct") & rows["oracle"]).astype(float)
    same = {"hedging": 0, "struggle": 0, "coverage": 1, "words": 12, "recall": 1, "self_rating": 0.5}
    about = {"dataset": "musique", "type": "3hop", "model": "toy", "correct": False}
    return rows.drop(columns=["oracle", "confident_wrong"]).assign(**same, **about)


@pytest.mark.parametrize(
    ("spike", "any_line", "holds"),
    [(0.15, False, [True, True]), (0.15, True, [True, False]), (0, False, [False] * 2)],
)
def test_a_spike_is_anchoring_only_beyond_the_irrelevant_facts(tmp_path, spike, any_line, holds):
    save_results(answers(spike, any_line), tmp_path, "injection_3hop", model="toy", judge="rules")
    table = second_paper_claims(tmp_path / "results")
    verdicts = table.set_index("claim")["verdict"]
    assert [
        verdicts[c] == "holds" for c in ("one fact raises PHC", "by more than an irrelevant fact does")
    ] == holds
    assert verdicts["PHC rises with capability"] == "not testable at this scale"
    assert table["reconstructed"].all() and "chains" in table.attrs["absent"]


def test_models_are_compared_on_the_questions_that_all_were_asked(tmp_path):
    rows = answers(0, False)
    save_results(rows, tmp_path, "injection_3hop", model="toy")
    shared = rows[rows["id"].isin(rows["id"].unique()[:20])]
    for model in ("toy", "other"):
        save_results(shared.assign(model=model), tmp_path, f"capability_{model}", model=model)
    assert models_table(tmp_path / "results")["model"].value_counts().to_dict() == {"toy": 20, "other": 20}
