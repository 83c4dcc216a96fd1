"""The joint study's prompts, rows and verdicts."""

import numpy as np
import pandas as pd
import pytest

from rag_circuits.core.prompt import Region
from rag_circuits.datasets.chains import make_chains
from rag_circuits.escalation.features import FEATURES
from rag_circuits.models.chat import LocalChat
from rag_circuits.models.generation import generate
from rag_circuits.models.prompts import conversation_ids
from rag_circuits.study.injection import (
    _STYLE,
    GRAPH_FEATURES,
    joint_claims,
    joint_rows,
    prompt_of,
    sweep_cases,
)
from rag_circuits.study.measure import Asker
from rag_circuits.tracing.trace import trace

POOL = make_chains("known", 3)
CASES = sweep_cases(POOL[0], POOL[0].passages[:2], POOL, 0)


def test_the_traced_prompt_is_the_sweeps_with_each_fact_as_a_passage(chat_tokenizer):
    for case in CASES:
        prompt = prompt_of(chat_tokenizer, case)
        assert list(prompt.ids) == conversation_ids(chat_tokenizer, case.query.messages)
        for j, fact in enumerate(case.query.facts, 2):
            assert "".join(prompt.pieces[t] for t in prompt.positions(Region.PASSAGE, j)).strip() == fact
        assert prompt.text_of(Region.QUESTION).strip() == case.query.question
        assert (prompt.control is not None) == (case.arm == "controlled")


def test_marking_the_facts_after_answering_changes_no_share(tiny_chat):
    prompt = prompt_of(tiny_chat.tokenizer, CASES[1])
    [(_, response)] = generate(tiny_chat, [prompt], _STYLE)
    shares = trace(tiny_chat, response).credit.shares.passages
    rows = joint_rows(tiny_chat, Asker(LocalChat(tiny_chat)), CASES[:2])
    assert rows["fact_share"][1] == pytest.approx(shares[2], abs=1e-4)


def test_only_injected_facts_get_a_share(tiny_chat):
    rows = joint_rows(tiny_chat, Asker(LocalChat(tiny_chat)), [CASES[0], CASES[1], CASES[-1]])
    none, one, controlled = rows["fact_share"]
    assert none == 0 and abs(one) > 0 and np.isnan(controlled)


@pytest.mark.parametrize(("effect", "holding"), [(1, 5), (0, 0)])
def test_the_hypotheses_hold_where_planted_and_nowhere_else(effect, holding):
    rng, n, parts = np.random.default_rng(0), 120, []
    for arm, k in [
        ("gold", 0),
        ("gold", 1),
        ("gold", 2),
        ("irrelevant", 1),
        ("controlled", 0),
        ("controlled", 1),
    ]:
        wrong = (rng.random(n) < 0.3 + 0.4 * effect * ((arm, k) == ("gold", 1))).astype(float)
        rows = pd.DataFrame(rng.normal(size=(n, 4)), columns=["passage_share", "fact_share", "qceg", "words"])
        rows += effect * np.column_stack(
            [np.full(n, -k * (arm != "irrelevant")), np.full(n, arm == "gold"), -2 * wrong, np.zeros(n)]
        )
        parts.append(
            rows.assign(id=range(n), group=range(n), arm=arm, k=k, hops=3, wrong=wrong, confident_wrong=wrong)
        )
    questions = pd.DataFrame(
        rng.random((n, len(FEATURES) + len(GRAPH_FEATURES))), columns=[*FEATURES, *GRAPH_FEATURES]
    )
    helped = (questions["qceg"] if effect else rng.random(n)) > 0.3
    questions = questions.assign(dataset="made up", group=range(n), gain=np.where(helped, 0.5, -0.5))
    assert (
        joint_claims(pd.concat(parts, ignore_index=True), questions)["verdict"] == "holds"
    ).sum() == holding
