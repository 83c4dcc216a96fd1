"""The comparisons behind the claims table, on planted data with each effect and without it."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from statsmodels.stats.contingency_tables import mcnemar

from rag_circuits.core.errors import InputError
from rag_circuits.detection.validation import planted_rows
from rag_circuits.report.detection import (
    accuracy_lead,
    auroc_lead,
    detector_table,
)
from rag_circuits.report.routing import control_table
from rag_circuits.report.structure import mean_auroc
from rag_circuits.stats.bootstrap import Estimate, average, mean
from rag_circuits.stats.calibration import calibration_error
from rag_circuits.stats.contrast import auroc_difference, verdict
from rag_circuits.study.extras import resolve, with_metrics
from rag_circuits.study.first_paper import first_paper_claims
from rag_circuits.study.results import save_results
from rag_circuits.tracing.structure import SIX

ABOUT = {"model": "toy", "graph": "flow", "basis": "neurons"}


def answers(n, seed=0, **columns):
    rng = np.random.default_rng(seed)
    lengths = {f"{part}_tokens": rng.integers(5, 99, n) for part in ("answer", "prompt", "question")}
    ids = np.arange(n).astype(str)
    return pd.DataFrame(
        {"model": "toy", "dataset": "a", "id": ids, "group": ids, "correct": rng.random(n) < 0.4, **lengths}
    ).assign(**columns)


def test_a_difference_of_areas_is_paired():
    rng = np.random.default_rng(0)
    labels, shared = rng.random(300) < 0.4, rng.normal(size=300)
    first, second = shared + labels, shared + 0.7 * labels
    found = auroc_difference(first, second, labels)
    assert found.value == pytest.approx(roc_auc_score(labels, first) - roc_auc_score(labels, second))
    assert 0 < found.low < found.high < found.low + 0.04
    assert auroc_difference(*(shared + labels + rng.normal(size=300) for _ in "ab"), labels).p > 0.05


def test_an_average_covers_the_truth_and_needs_every_part():
    rng = np.random.default_rng(0)
    found = [average([mean(rng.normal(centre, 1, 30)) for centre in (-1, 1)], null=0) for _ in range(200)]
    assert 0.02 <= np.mean([e.p < 0.05 for e in found]) <= 0.09
    assert all((e.p < 0.05) == (e.low * e.high > 0) for e in found)
    assert average([found[0], Estimate(reason="none")]).reason == "none"


def test_telling_benchmarks_apart_is_not_telling_right_from_wrong():
    rng, rows = np.random.default_rng(1), answers(600, dataset=["a", "b"] * 300)
    rows["correct"] = rng.random(600) < rows["dataset"].map({"a": 0.8, "b": 0.2})
    rows["value"] = (rows["dataset"] == "a") * 5 + rng.normal(size=600)
    assert roc_auc_score(rows["correct"], rows["value"]) > 0.7
    assert mean_auroc(rows, "value").low < 0.5 < mean_auroc(rows, "value").high
    assert "constant" in mean_auroc(rows.assign(value=rows.index == 0), "value").reason


@pytest.mark.parametrize(
    ("low", "high", "effect", "p", "expected"),
    [
        (0.01, 0.09, 0.05, 0.01, "holds"),
        (-0.09, -0.01, 0.05, 0.01, "reversed"),
        (-0.04, 0.04, 0.05, 0.9, "smaller than claimed"),
        (-0.04, 0.06, 0.05, 0.9, "inconclusive (needs N = 450)"),
        (-0.04, 0.06, None, 0.9, "inconclusive (needs N = 10,250)"),
        (-0.06, 0.04, None, 0.9, "inconclusive"),
    ],
)
def test_verdicts_on_a_difference(low, high, effect, p, expected):
    estimate = Estimate((low + high) / 2, low, high, 200)
    assert verdict(estimate, null=0, direction=1, effect=effect, corrected_p=p, smaller_class=50) == expected


def arms(n, fixed, broken):
    rng = np.random.default_rng(2)
    routes = {name: rng.normal(size=n) for name in ("q_q", "q_ext", "qceg", "q_q_high", "q_int_high")}
    plain = answers(n, arm="none", answer_hash="x", **routes).astype({"correct": "boolean"})
    plain["q_ext"] -= plain["correct"].astype(float)
    steered = plain.assign(
        arm="all three", qceg=plain["qceg"] + rng.normal(1, 1, n), q_int_high=rng.normal(size=n)
    )
    flipped = [*plain.index[~plain["correct"]][:fixed], *plain.index[plain["correct"]][:broken]]
    steered.loc[flipped, "correct"], steered.loc[flipped, "answer_hash"] = ~steered["correct"][flipped], "y"
    steered.loc[n - 1, "correct"] = pd.NA
    return pd.concat([plain, steered[::-1]], ignore_index=True)


def test_fixed_and_broken_are_counted_by_question():
    [found] = control_table(arms(200, 12, 4), ["all three"]).to_dict("records")
    assert [found[name] for name in ("N", "unlabelled", "changed", "fixed", "broken")] == [199, 1, 16, 12, 4]
    assert found["gain"].value == pytest.approx(8 / 199)
    assert found["McNemar p"] == pytest.approx(mcnemar([[0, 12], [4, 0]]).pvalue)


def scored(n=400):
    rng, rows = np.random.default_rng(3), answers(n, dataset=["a", "b"] * (n // 2), refused="")
    truth = rng.random(n)
    rows["correct"] = rng.random(n) < truth
    scores = {"graph transformer": truth, "self-judge": rng.random(n), "timid": 0.45 + truth / 10}
    scores["self-judge, fitted"] = scores["self-judge"]
    return pd.concat(
        rows.assign(detector=name, protocol=protocol, score=score).sample(frac=1, random_state=len(name))
        for name, score in scores.items()
        for protocol in ("folds", "halves")
    )


def test_detectors_are_compared_on_the_same_answers():
    scores = scored()
    table = detector_table(scores, "folds").set_index("detector")
    own = scores.query("detector == 'timid' and protocol == 'folds' and dataset == 'b'")
    assert table["b"]["timid"].value == pytest.approx(roc_auc_score(own["correct"], own["score"]))
    lead = auroc_lead(scores, "timid", "self-judge")
    assert lead.value == pytest.approx(table["mean"]["timid"].value - table["mean"]["self-judge"].value)
    assert accuracy_lead(scores, "timid", "self-judge").low > 0.1
    assert not accuracy_lead(scores, "absent", "self-judge").estimable
    folds = scores[scores["protocol"] == "folds"]
    parts = [folds[folds["detector"] == name] for name in ("graph transformer", "timid")]
    errors = [calibration_error(own["score"], own["correct"], equal_bins=6).value for own in parts]
    assert errors[0] < 0.07 < 0.15 < errors[1]


def test_the_claims_table_finds_what_was_planted_and_no_more(tmp_path):
    rng, rows = np.random.default_rng(4), answers(400, dataset=["a", "b"] * 200)
    for name in [*(metric.name for metric in SIX), "middle_layers", "low_layers"]:
        rows[name] = rng.normal(size=400)
    rows["correct"] = rng.random(400) < rows["answer_tokens"] / 100
    rows["dag_l"] += rows["correct"]
    rows["max_pr"] += rows["correct"]
    rows["density"] += rows["answer_tokens"] / 10
    save_results(rows, str(tmp_path), "structure_toy", **ABOUT)
    assert first_paper_claims(tmp_path / "results").attrs["absent"] == ["control", "detection", "routing_*"]
    save_results(arms(300, 40, 5), str(tmp_path), "control", **ABOUT, arms={"all three": {"question": 1}})
    save_results(arms(300, 40, 5).query("arm == 'none'"), str(tmp_path), "routing_toy", **ABOUT)
    save_results(scored(), str(tmp_path), "detection", **ABOUT)
    table = first_paper_claims(tmp_path / "results").set_index("claim")
    found = {claim: v for claim, v in table["adjusted verdict"].items() if v in ("holds", "reversed")}
    assert found == {
        "DAG-L is higher when correct": "holds",
        "MaxPR is lower when correct": "reversed",
        "Q→EXT is lower when correct": "holds",
        "the graph transformer is more accurate than the self-judge": "holds",
        "attention control raises accuracy": "holds",
        "control raises the QCEG score": "holds",
    }
    assert table["verdict"]["Dens is higher when correct"] == "holds"  # only by way of length
    uncounted = table.index[table["not counted"] != ""]
    assert [claim.split(" is ")[0] for claim in uncounted] == [
        "Dens",
        "T_disc",
        "the low layers' QCEG score",
        "control raises the QCEG score",
        "control raises Q→INT in the high layers",
    ]
    assert table["substitute"]["DAG-L is higher when correct"] == "a cheaper graph"
    assert "Mix-MuSiQue" in table["substitute"]["attention control raises accuracy"]


@pytest.mark.parametrize(("score", "word"), [(0.9, "Yes"), (0.1, "No")])
def test_beating_a_self_judge_that_always_says_one_thing_is_no_evidence(tmp_path, score, word):
    rows = scored()
    rows["score"] = rows["score"].mask(rows["detector"] == "self-judge", score)
    save_results(rows, str(tmp_path), "detection", **ABOUT)
    [verdict] = first_paper_claims(tmp_path / "results")["adjusted verdict"]
    assert verdict == f"not testable: the self-judge says {word} to 100% of the answers"


def test_a_metric_from_outside_the_package(tmp_path, monkeypatch):
    (tmp_path / "my_ideas.py").write_text("def size(graph):\n    return len(graph.edges)\n")
    monkeypatch.syspath_prepend(tmp_path)
    rows = with_metrics(planted_rows(4), resolve(["my_ideas:size"]))
    assert list(rows["size"]) == list(map(len, rows["edge_weight"]))
    for names, cause in [(["my_ideas:other"], "can't import"), (["math:pi"], "must be a function")]:
        with pytest.raises(InputError, match=cause):
            resolve(names)
    with pytest.raises(InputError, match="already have a column"):
        with_metrics(rows, {"size": len})
