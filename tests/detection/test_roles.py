"""Tokens' roles and flows, and the detectors that read them."""

from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from rag_circuits.core.graph import Graph, NodeKind, make_edges, make_nodes
from rag_circuits.core.graph_files import graph_columns
from rag_circuits.core.prompt import Prompt, Region
from rag_circuits.detection.graph_transformer import Design, fit_graph_transformer
from rag_circuits.detection.roles import BANDS, ROLES, fit_role_means, role_means, token_flows, token_roles
from rag_circuits.detection.validation import planted_rows

REGIONS = (Region.SYSTEM, Region.PASSAGE, Region.PASSAGE, Region.QUESTION, *[Region.ANSWER] * 3)
PROMPT = Prompt((0,) * 7, ("",) * 7, REGIONS, (-1, 0, 0, -1, -1, -1, -1), n_passages=1, final=(6,))
CUE = 5


def read_at(layer, weight=2.0):
    "A graph in which the cue reads a passage's token at this layer, and carries it to the logit."
    kinds = [NodeKind.STATE, NodeKind.STATE, NodeKind.LOGIT]
    nodes = make_nodes(kinds, [1, CUE, CUE], [layer - 1, layer, 7])
    return Graph(nodes, make_edges([0, 1], [1, 2], [weight, 5.0], [False, True]), PROMPT)


def test_the_response_has_three_roles():
    named = [ROLES[role] for role in token_roles(PROMPT)]
    assert named == ["other", "passage", "passage", "question", "reasoning", "cue", "final"]
    assert {ROLES[role] for role in token_roles(replace(PROMPT, final=()))[4:]} == {"reasoning"}


def test_flows_keep_their_depth_and_their_sign():
    flows = np.sinh(token_flows(read_at(2, weight=-2.0))).reshape(-1, 3, BANDS)
    np.testing.assert_allclose(flows[CUE], [[0, -2, 0, 0], [0, 0, 0, 0], [0, 0, 0, 5]])
    np.testing.assert_allclose(flows[1], [[0, 0, 0, 0], [0, -2, 0, 0], [0, 0, 0, 0]])


def test_a_token_that_is_not_in_the_graph_does_not_count_in_its_roles_mean():
    graph = read_at(2)
    np.testing.assert_allclose(role_means(graph)[ROLES.index("passage")], token_flows(graph)[1])


def depth_rows(seed):
    "Rows whose classes differ only in the layer at which the passage is read."
    rows = planted_rows(120, seed=seed).to_dict("records")
    weights = np.random.default_rng(seed).uniform(1, 3, len(rows))
    for row, weight in zip(rows, weights, strict=True):
        row |= graph_columns(read_at(5 if row["correct"] else 1, weight))
    return pd.DataFrame(rows)


def area(detector):
    unseen = depth_rows(1)
    return roc_auc_score(unseen["correct"], detector(unseen))


def test_the_linear_model_sees_depth():
    assert area(fit_role_means(depth_rows(0))) == 1


@pytest.mark.skipif(not find_spec("dgl"), reason="DGL is not installed")
def test_the_transformer_sees_depth_only_with_roles():
    settings = {"by_token": True, "epochs": 6, "learning_rate": 3e-3}
    assert area(fit_graph_transformer(depth_rows(0), Design(width=16), **settings)) == 1
    assert area(fit_graph_transformer(depth_rows(0), Design(width=16, roles=False), **settings)) < 0.7
