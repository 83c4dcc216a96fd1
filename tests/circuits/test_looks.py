"""What the heads read, and the split of their scores, against the frozen model and against small edits."""

from dataclasses import replace

import pytest
import torch
from tiny_models import FAMILIES, RELATIVES, assert_close, pair, random_ids

from rag_circuits.circuits.choice import against_correction
from rag_circuits.circuits.looks import _through_scores, _to_stream
from rag_circuits.circuits.reads import Outflow, read_choice
from rag_circuits.models.forward import attend, record, rotations_at, run_block
from rag_circuits.tracing.backward import backward
from rag_circuits.tracing.bases import Neurons
from rag_circuits.tracing.edits import Branch, run_branches

IDS = random_ids(100)
WORD = range(97, 100)
LIVE = 20  # so that the live rows span two strips


def choice_on(family):
    tape = record(pair(family)[1].network, IDS)
    return tape, against_correction(tape, WORD, [*IDS[97:99], 1])


@pytest.mark.parametrize("family", FAMILIES)
def test_what_the_heads_read_is_all_that_earlier_tokens_gave(family):
    tape, choice = choice_on(family)
    reads = read_choice(tape, choice, Neurons, LIVE)
    credit = backward(tape, choice.target, Neurons)
    first = choice.rows.start
    assert_close(reads.flow[..., :first].sum(), (credit.embedding + credit.bias)[:first].sum(), 1e-3)
    assert_close(reads.attention.sum(-1), torch.full(reads.flow.shape[:2], 3.0))

    [stream] = run_branches([Branch(tape, first)], [IDS[first:-1]])
    assert choice.logit(tape, stream) == pytest.approx(choice.target.value, abs=1e-3)


class FrozenNorm:
    "A norm whose scale stays as it was at its first call."

    def __init__(self, norm):
        self.norm, self.gain, self.scale = norm, norm.gain, None

    def __call__(self, x):
        if self.scale is None:
            self.scale = self.norm(x)[1]
        centred = x - x.mean(-1, keepdim=True) if self.norm.centre else x
        return centred * self.scale * self.gain + (
            0 if self.norm.bias is None else self.norm.bias
        ), self.scale


@pytest.mark.parametrize("family", [name for name in [*FAMILIES, *RELATIVES] if name != "gemma2"])  # it caps
def test_the_gradient_through_the_scores_equals_a_finite_difference(family):
    tape, _ = choice_on(family)
    block = tape.network.blocks[1]
    attention = block.attention
    norms = {name: getattr(attention, name) for name in ("norm", "q_norm", "k_norm")}
    frozen = replace(attention, **{name: FrozenNorm(norm) for name, norm in norms.items() if norm})
    rotation = rotations_at(tape.network, [range(100)]).get(attention.rotary)
    generator = torch.Generator().manual_seed(0)
    to_heads = torch.randn(tape.state(1, LIVE).q.shape, generator=generator)
    direction = torch.randn(tape.stream(1).shape, generator=generator)

    def read_with_the_values_held(step):
        outputs = []

        def mix(q, k, _):
            outputs.append(attend(attention, q, k.transpose(0, 1), tape.cache(1)[1]))
            return outputs[0].clone()

        run_block(replace(block, attention=frozen), tape.stream(1) + step * direction, rotation, mix)
        return (outputs[0][LIVE:].double() * to_heads.flatten(1)).sum()

    read_with_the_values_held(0)
    expected = (read_with_the_values_held(3e-3) - read_with_the_values_held(-3e-3)) / 6e-3

    to_queries, to_keys = _through_scores(tape, 1, LIVE, to_heads)
    gradient = _to_stream(tape, 1, 0, to_keys, of_keys=True)
    gradient[LIVE:] += _to_stream(tape, 1, LIVE, to_queries, of_keys=False)
    assert_close((gradient * direction).sum(), expected, 2e-2)


def test_outflow_leaves_out_what_stays_within_a_word():
    tape, choice = choice_on("llama")
    ends = torch.arange(100)
    ends[30:] = 99
    by_token, by_word = Outflow(torch.arange(100)), Outflow(ends)
    read_choice(tape, choice, Neurons, LIVE, [by_token.add, by_word.add])
    assert torch.equal(by_token.credit[:30], by_word.credit[:30])
    assert by_token.credit[30:].any() and not by_word.credit[30:].any()
