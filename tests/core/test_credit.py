import numpy as np
import pytest

from rag_circuits.core.credit import Credit, shares_by_row, shares_of
from rag_circuits.core.prompt import Prompt, Region

REGIONS = (Region.TEMPLATE, *[Region.PASSAGE] * 3, Region.QUESTION, Region.TEMPLATE)
PROMPT = Prompt(tuple(range(6)), tuple("abcdef"), REGIONS, (-1, 0, 0, 2, -1, -1), n_passages=3)


def test_shares_are_signed_sums_without_the_sink():
    shares = shares_of(PROMPT, np.array([99.0, 7, -2, -3, 1, 1]))
    assert (shares.passages, shares.scale) == ((0.5, 0, -0.3), 10)
    assert shares.regions == {"template": 0.1, "system": 0, "history": 0, "question": 0.1, "answer": 0}


def test_each_row_has_its_own_shares():
    rows = np.array([[9, 1, 1, 2, 0, 0], [9, 0, 0, -1, 3, 0]], np.float16)
    assert [shares.passages for shares in shares_by_row(PROMPT, rows)] == [(0.5, 0, 0.5), (0, 0, -0.25)]


def test_bias_and_error_are_part_of_a_tokens_credit():
    embedding, bias, error = np.zeros((3, 6))
    embedding[1], bias[3], error[[0, 4]] = 5, 1, (50, -2)
    credit = Credit(PROMPT, 60.0, embedding, bias, error)
    assert credit.tokens.tolist() == [50, 5, 0, 1, -2, 0]
    assert credit.shares.passages == (5 / 8, 0, 1 / 8)
    assert credit.error_share == 2 / 8
    assert credit.gap == pytest.approx(0.1)


def test_no_credit_at_all():
    credit = Credit(PROMPT, 0.001, *np.zeros((3, 6)))
    assert (credit.shares.passages, credit.error_share, credit.gap) == ((0, 0, 0), 0, 0.001)


def test_no_passages():
    prompt = Prompt((1, 2), ("a", "b"), (Region.TEMPLATE, Region.QUESTION), (-1, -1))
    shares = shares_of(prompt, np.array([3.0, -2]))
    assert (shares.passages, shares.regions["question"]) == ((), -1)
