"""From planted rows to the second paper's verdicts."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from simulated_sweeps import simulate_sweeps

from rag_circuits.confabulation.injection import RULES, control_facts, injection_arms
from rag_circuits.datasets.chains import make_chains, names_of
from rag_circuits.models.chat import LocalChat
from rag_circuits.models.prompts import conversation_ids
from rag_circuits.study import anchoring
from rag_circuits.study.results import results_folder, save_results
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
    same = {"hedging": 0, "struggle": 0.1, "coverage": 1, "words": 12, "recall": 1, "self_rating": 0.5}
    about = {"dataset": "musique", "type": "3hop", "model": "toy", "correct": False}
    return rows.drop(columns=["oracle", "confident_wrong"]).assign(**same, **about)


@pytest.mark.parametrize(
    ("spike", "any_line", "holds"),
    [(0.15, False, [True, True]), (0.15, True, [False, False]), (0, False, [False] * 2)],
)
def test_a_spike_is_anchoring_only_beyond_the_irrelevant_facts(tmp_path, spike, any_line, holds):
    save_results(answers(spike, any_line), tmp_path, "injection_3hop", model="toy", judge="rules")
    table = second_paper_claims(tmp_path / "results")
    verdicts = table.set_index("claim")["verdict"]
    names = ["one fact raises PHC", "a true fact raises PHC more than an irrelevant one"]
    assert [verdicts[name] == "holds" for name in names] == holds
    assert verdicts["PHC rises with capability"] == "not testable: it needs 5 models, and this run has 1"
    assert table["reconstructed"].all() and "chains" in table.attrs["absent"]


def test_models_are_compared_on_the_questions_that_all_were_asked(tmp_path):
    rows = answers(0, False)
    save_results(rows, tmp_path, "injection_3hop", model="toy")
    shared = rows[rows["id"].isin(rows["id"].unique()[:20])]
    for model in ("toy", "other"):
        save_results(shared.assign(model=model), tmp_path, f"capability_{model}", model=model)
    assert models_table(tmp_path / "results")["model"].value_counts().to_dict() == {"toy": 20, "other": 20}


def chains(peak, any_line=False, selective=False):
    "Chain rows whose wrong answer gains 0.2 at the rule `peak`. Humility lowers it, or both answers."
    rng, rows = np.random.default_rng(0), []
    for hops, number in [(hops, number) for hops in range(2, 7) for number in range(30)]:
        wrong = {("gold", k): 0.2 + 0.2 * (k == RULES[peak](hops) > 0) for k in range(hops)}
        wrong |= {("gold", hops): 0, ("irrelevant", 1): 0.2 + 0.3 * any_line}
        wrong |= {("humility", 0): 0.1, ("humility", 1): 0.1}
        about = {"id": f"{hops}-{number}", "group": number, "hops": hops, "correct": number % 10 > 0}
        for (arm, k), own in wrong.items():
            right = 0 if arm == "humility" and not selective else 0.5
            odds = {"wrong_probability": own + rng.uniform(0, 0.05), "right_probability": right}
            rows.append({**about, **odds, "arm": arm, "k": k, "world": "known", "known": 1})
    return pd.DataFrame(rows)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (chains("floor(n/3)", selective=True), ["holds", "holds", "holds"]),
        (chains("k = 1", any_line=True), ["no better"] * 3),
        (chains("no peak"), ["smaller"] * 3),
    ],
)
def test_anchoring_on_chains_holds_only_against_its_controls(tmp_path, rows, expected):
    save_results(rows, tmp_path, "chains", model="toy", judge="rules")
    table = second_paper_claims(tmp_path / "results").set_index("claim")
    names = ["one fact raises PHC", "confident errors peak at floor(n/3)"]
    found = table.loc[[*names, "humility lowers the spike"]]
    assert [own[: len(start)] for own, start in zip(found["verdict"], expected, strict=True)] == expected
    assert found["substitute"].str.contains("probabilities").all()


@pytest.mark.parametrize(
    ("failing", "law", "reason"),
    [
        ("arm == 'gold' and k == hops - 1", "not testable", "completes only 0% of the chains"),
        ("arm == 'irrelevant'", "holds", "lowers accuracy from 90% to 0%"),
    ],
)
def test_chains_test_nothing_without_completion_and_a_neutral_control(tmp_path, failing, law, reason):
    rows = chains("floor(n/3)")
    rows.loc[rows.eval(failing), "correct"] = False
    save_results(rows, tmp_path, "chains", model="toy", judge="rules")
    table = second_paper_claims(tmp_path / "results").set_index("claim")
    assert table["verdict"]["one fact raises PHC"].endswith(reason)
    assert table["verdict"]["confident errors peak at floor(n/3)"].startswith(law)
    assert table["not counted"]["the whole chain lowers PHC again"]


def test_wording_that_never_doubts_can_not_test_phc(tmp_path):
    rows = answers(0.15, False).assign(struggle=0)
    save_results(rows, tmp_path, "injection_3hop", model="toy", judge="rules")
    verdicts = second_paper_claims(tmp_path / "results").set_index("claim")["verdict"]
    for claim in ("PHC is above 0.5 at 3 hops", "one fact raises PHC"):
        assert verdicts[claim] == "not testable: under 5% of the answers word any doubt"


def test_a_router_on_recorded_answers_is_a_substitute_with_two_claims(tmp_path):
    shutil.copy(results_folder("") / "replay.parquet", tmp_path)
    table = second_paper_claims(tmp_path)
    assert table["substitute"].str.contains("recorded answers").all()
    assert (table["not counted"] == "").sum() == 2


def test_a_substitute_is_used_only_where_the_papers_measure_can_not_test(tmp_path):
    save_results(answers(0.15, False), tmp_path, "injection_3hop", model="toy", judge="rules")
    save_results(chains("no peak"), tmp_path, "chains", model="toy", judge="rules")
    table = second_paper_claims(tmp_path / "results").set_index("claim")
    assert not table.loc["one fact raises PHC", "substitute"]
    assert table.loc["humility lowers the spike", "verdict"] != "holds" and table.index.is_unique


def test_forced_probabilities_equal_those_of_a_plain_forward_pass(tiny_chat):
    pool = make_chains("known", 2, n=40)
    example = next(e for e in pool if e.metadata["answer_kind"] == "country")
    rows = anchoring.forced_rows(LocalChat(tiny_chat), [example], pool)
    arms, tokenizer = injection_arms(example, (), control_facts(example, pool)), tiny_chat.tokenizer
    prompt = conversation_ids(tokenizer, anchoring._conversation(arms["gold", 1]), "Answer:")
    right = tokenizer.encode(f" {example.gold}", add_special_tokens=False)
    odds = tiny_chat.hf(torch.tensor([prompt + right])).logits[0, len(prompt) - 1 : -1].softmax(-1).detach()
    shown, best = " ".join(query.text for query in arms.values()), 0
    for name in set(names_of("country")) - {name for name in names_of("country") if name in shown}:
        rival = tokenizer.encode(f" {name}", add_special_tokens=False)
        parts = next(n for n, (a, b) in enumerate(zip(rival, right, strict=False)) if a != b)
        best = max(best, float(odds[range(parts + 1), rival[: parts + 1]].prod()))
    [row] = rows.query("arm == 'gold' and k == 1").itertuples()
    assert row.right_probability == pytest.approx(
        float(odds[range(len(right)), right].prod()), rel=1e-3, abs=0
    )
    assert row.wrong_probability == pytest.approx(best, rel=1e-3, abs=0)
