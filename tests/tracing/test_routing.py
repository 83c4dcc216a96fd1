"""Routing between regions, the layer profile, and the rows that hold them."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from rag_circuits.core.errors import InputError
from rag_circuits.core.example import Example, Passage
from rag_circuits.core.graph_files import row_graph
from rag_circuits.core.prompt import Control, Prompt, Region
from rag_circuits.datasets.questions import load_questions
from rag_circuits.detection.features import observe
from rag_circuits.models.generation import Response
from rag_circuits.models.prompts import Style, build_prompt
from rag_circuits.study.control import Arm, best_factors, measure_arms, measure_factors
from rag_circuits.study.results import load_results, save_results
from rag_circuits.study.survey import routing_of, survey
from rag_circuits.tracing.method import Method
from rag_circuits.tracing.routing import (
    ROUTED,
    band_sum,
    graph_routing,
    layer_profile,
    pair_counts,
    qceg_score,
    routing_regions,
    routing_summary,
)
from rag_circuits.tracing.structure import graph_metrics
from rag_circuits.tracing.trace import trace

PASSAGES = (Passage("Hesby is on the Aul. " * 3), Passage("Tarnwick is on the Dessel.", "Towns"))
EXAMPLE = Example(
    "1", "Which river is Tarnwick on?", PASSAGES, "Surely the Dessel, as Tarnwick is.", "Dessel"
)
BRIEF = Style(prompt="reasoning", reasoning_tokens=5, answer_tokens=2)


def answered(model, **style):
    return Response(build_prompt(model.tokenizer, EXAMPLE, Style(**style)))


def test_whole_words_decide_what_is_external():
    pieces = (
        "",
        "the Desselbank ox Aul",
        "Who?",
        " The",
        " Des",
        "sel",
        " A",
        "UL",
        " ox",
        "\nAul",
        " Desselbank",
    )
    regions = (
        Region.TEMPLATE,
        Region.PASSAGE,
        Region.QUESTION,
        *[Region.ANSWER] * 6,
        Region.TEMPLATE,
        Region.ANSWER,
    )
    prompt = Prompt((0,) * 11, pieces, regions, (-1, 0, *[-1] * 9), 1)
    names = [ROUTED[r] if r >= 0 else "" for r in routing_regions(prompt)]
    assert names == ["", "P", "Q", "INT", "INT", "INT", "EXT", "EXT", "INT", "", "EXT"]
    assert (
        pair_counts(prompt)[1, 2] == 2 and pair_counts(prompt)[2, 1] == 10 and pair_counts(prompt)[0, 0] == 0
    )


@pytest.mark.parametrize("question_first", [False, True])
@pytest.mark.parametrize("control", [None, Control(low=0.5)])
def test_a_pass_that_stops_at_the_question_sums_the_whole_graphs_edges(tiny_chat, question_first, control):
    response = answered(tiny_chat, question_first=question_first, control=control)
    graph = trace(tiny_chat, response, Method(target="response", max_edges=None)).unpruned
    regions, signed, mass = routing_regions(response.prompt), np.zeros((2, 4, 4)), np.zeros((2, 4, 4))
    for edge in graph.edges[~graph.edges["residual"]]:
        source, target = graph.nodes[edge["source"]], graph.nodes[edge["target"]]
        x, y = regions[source["position"]], regions[target["position"]]
        if x >= 0 and 0 <= y < 3:
            signed[target["layer"], x, y] += edge["weight"]
            mass[target["layer"], x, y] += abs(edge["weight"])
    found = routing_of(tiny_chat, response)
    assert mass[0, 0, :3].all() and mass[0, 3, 1] > 0
    for name, expected, from_graph in zip(
        ("signed", "mass"), (signed, mass), graph_routing(graph, 2), strict=True
    ):
        np.testing.assert_allclose(found[f"routing_{name}"], expected.ravel(), atol=1e-4)
        np.testing.assert_allclose(from_graph, expected, atol=1e-4)


def test_the_score_and_the_bands():
    mass = np.zeros((32, 4, 4))
    assert np.isnan(qceg_score(mass))
    mass[7, 0, 0], mass[0, 0, 1], mass[8, 0, 1], mass[31, 0, 2], mass[3, 3, 1] = 3, 1, 4, 2, 7
    assert routing_summary(mass) == {
        "q_q": 0.3, "q_ext": 0.5, "q_q_high": 0, "q_int_high": 0.2, "p_answer": 0.5, "qceg": 0.5
    }  # fmt: skip
    profile = layer_profile([7, 8, 18, 19], 32)
    assert [band_sum(profile, band) for band in ("low", "middle", "high")] == [0.25, 0.5, 0.75]


def test_the_layer_profile_counts_the_strongest_units(tiny_chat):
    sizes, response = [], answered(tiny_chat)
    trace(tiny_chat, response, watch=[lambda p: sizes.insert(0, (p.units.activations * p.effects)[1:].abs())])
    floor = np.sort(np.concatenate([size.flatten() for size in sizes]))[-1024]
    _, found = observe(tiny_chat, response, Style(), Method())
    assert list(found["layer_profile"] * 1024) == [int((size >= floor).sum()) for size in sizes]


def test_arms_are_paired_and_only_the_named_ones_are_routed(tiny_chat):
    examples = [replace(EXAMPLE, id=str(n), question="Which river? " * n, answer=None) for n in (4, 5, 6)]
    arms = {"none": Arm(None, 3, 3), "on": Arm(Control(low=0.5), 3, 2), "placebo": Arm(Control(placebo=0), 1)}
    rows = measure_arms(tiny_chat, examples, BRIEF, arms)
    assert rows.groupby("arm")["id"].agg(list).to_dict() == {
        "none": ["4", "5", "6"],
        "on": ["4", "5", "6"],
        "placebo": ["4"],
    }
    assert list(rows["q_q"].notna()) == [True, True, False, True, True, True, False]
    more = measure_arms(tiny_chat, examples, BRIEF, arms | {"on": arms["on"]._replace(routed=3)})
    assert more["q_q"].notna().sum() == 6
    assert not np.allclose(rows["routing_mass"][0], rows["routing_mass"][1])
    pd.testing.assert_frame_equal(rows, measure_arms(tiny_chat, examples, BRIEF, arms))
    direct = measure_arms(tiny_chat, examples[:1], BRIEF, {"none": Arm(None, 1, 1)}, graph="direct")
    assert direct["routing_mass"][0].sum() > 0
    with pytest.raises(InputError, match="control of its own"):
        measure_arms(tiny_chat, examples, BRIEF, {"a": Arm(None, 1), "b": Arm(None, 1)})


@pytest.mark.parametrize("method", [Method(max_edges=50), Method(graph="direct", view="token", nodes=8)])
def test_a_survey_keeps_its_graphs_and_no_text(tiny_chat, tmp_path, method):
    save_results(survey(tiny_chat, [EXAMPLE], Style(), method, rules=[(0.8, 5)]), str(tmp_path), "toy")
    [row] = load_results(str(tmp_path / "results"), "toy").to_dict("records")
    traced, graph = trace(tiny_chat, answered(tiny_chat), method), row_graph(row)
    assert graph_metrics(graph) == graph_metrics(traced.graph)
    assert graph.prompt.regions == traced.graph.prompt.regions
    np.testing.assert_allclose(graph.edges["weight"], traced.graph.edges["weight"], rtol=2e-3)
    assert set(row["node_index"]) == {-1} and "Dessel" not in str(row)
    assert row["pruned"][0]["edges"] < row["edges"]


def test_a_control_is_scored_as_a_fresh_pass_would_score_it(tiny_chat, empty_cache):
    examples = load_questions("chains", split="dev", n=1, passages=6)
    rows = measure_factors(tiny_chat, examples, Style())
    chosen = best_factors(rows)
    answered = build_prompt(
        tiny_chat.tokenizer, replace(examples[0], answer=examples[0].gold), Style(control=chosen)
    )
    changed = rows.query("not (question == context == guidance == 1)")["log_prob"]
    assert len(changed) == 26 and changed.nunique() > 1
    assert trace(tiny_chat, answered, Method(target="response")).log_prob == pytest.approx(
        changed.max(), abs=1e-3
    )
