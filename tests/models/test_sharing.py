"What one prompt may copy from another."

import numpy as np
import pytest
from tiny_models import pair

from rag_circuits.models.sharing import Lender, Plan, run_parts, start_tape

IDS = np.arange(1, 10)


def lender_of(network, keep):
    plan = Plan(IDS, len(IDS), cuts=[3, 6, 9], keep=keep)
    tape = start_tape(network, plan)
    run_parts(tape, IDS, plan.cuts)
    return Lender(tape, IDS, plan.cuts)


@pytest.mark.parametrize(
    ("kept", "wanted", "cuts", "copied"),
    [
        ("cache", "cache", [], 8),
        ("cache", "cache", [3, 6, 9], 6),
        ("cache", "cache", [3, 7, 9], 3),
        ("cache", "all", [3, 6, 9], 0),
        ("all", "all", [3, 6, 9], 6),
        ("all", "all", [6, 9], 0),
    ],
)
def test_parts_are_copied_only_if_cut_and_recorded_alike(kept, wanted, cuts, copied):
    network = pair("llama")[1].network
    assert lender_of(network, kept).copyable(network, Plan(IDS, 9, cuts=cuts, keep=wanted)) == copied


def test_nothing_is_copied_from_another_network():
    lender = lender_of(pair("llama")[1].network, "cache")
    assert lender.copyable(pair("qwen2")[1].network, Plan(IDS, 9)) == 0
