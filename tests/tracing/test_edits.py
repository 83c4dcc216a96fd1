"""Edits on our own forward pass, against the same edits made with TransformerLens's hooks."""

import pytest
import torch
from tiny_models import FAMILIES, pair, random_ids, random_transcoders

from rag_circuits.core.errors import InputError
from rag_circuits.models.forward import record
from rag_circuits.tracing.edits import (
    AttentionEdit,
    Branch,
    UnitEdit,
    continue_greedily,
    onward,
    patched,
    run_branches,
)

IDS = random_ids(30)
START = 20


def edited_logits(model, *trials):
    tape = record(model.network, IDS)
    streams = run_branches([Branch(tape, START, edits) for edits in trials], [IDS[START:]] * len(trials))
    return [model.network.logits(stream) for stream in streams]


@torch.no_grad()
def hooked_logits(model, hooks, ids=IDS):
    return model.bridge.run_with_hooks(torch.tensor([ids]), fwd_hooks=hooks)[0, START:]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_branches_in_one_batch_equal_hooks(family):
    _, model = pair(family)

    def scale_edges(pattern, hook):
        pattern = pattern.clone()
        pattern[0, [[1], [3]], 22:, [4, 5, 21]] *= 2.5
        return pattern

    def cut_neuron(neurons, hook):
        neurons = neurons.clone()
        neurons[0, 23:25, 7] = 0
        return neurons

    edges = AttentionEdit(1, [1, 3], [4, 5, 21], onward(22), 2.5)
    whole, scaled, cut = edited_logits(model, [], [edges], [UnitEdit(0, 7, range(23, 25))])
    assert_same(whole, hooked_logits(model, []))
    assert_same(scaled, hooked_logits(model, [("blocks.1.attn.hook_pattern", scale_edges)]))
    assert_same(cut, hooked_logits(model, [("blocks.0.mlp.hook_post", cut_neuron)]))
    assert min((scaled - whole).abs().max(), (cut - whole).abs().max()) > 1e-3


def test_a_feature_is_taken_out_along_its_decoder():
    _, model = pair("llama")
    weights, coders = random_transcoders(model, reads="residual")
    stream = record(model.network, IDS).state(1).x_mid
    features = (stream @ weights[1]["W_enc"] + weights[1]["b_enc"]).relu()
    index = int(features[24].argmax())

    def take_out(output, hook):
        output = output.clone()
        output[0, 24] -= features[24, index] * weights[1]["W_dec"][index]
        return output

    whole, cut = edited_logits(model, [], [UnitEdit(1, index, range(24, 25), coders)])
    assert_same(cut, hooked_logits(model, [("blocks.1.mlp.hook_out", take_out)]))
    assert (cut - whole).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("edit", "hook", "where"),
    [
        (AttentionEdit(1, [2], range(30), onward(22)), "blocks.1.attn.hook_z", (0, slice(22, None), 2)),
        (UnitEdit(1, 7, onward(22)), "blocks.1.mlp.hook_post", (0, slice(22, None), 7)),
    ],
)
def test_a_patch_gives_what_the_donor_gave(edit, hook, where):
    _, model = pair("llama")
    donor = random_ids(30, seed=1)
    given = []
    hooked_logits(model, [(hook, lambda values, hook: given.append(values.clone()))], donor)

    def put_in(values, hook):
        values = values.clone()
        values[where] = given[0][where]
        return values

    [logits] = edited_logits(model, [patched(edit, record(model.network, donor))])
    assert_same(logits, hooked_logits(model, [(hook, put_in)]))


def test_an_edit_holds_while_new_tokens_are_chosen():
    _, model = pair("llama")
    edits = [AttentionEdit(layer, range(4), range(1, 20), onward(START), -3.0) for layer in range(3)]
    tape = record(model.network, IDS)
    branches = [Branch(tape, START), Branch(tape, START, edits)]
    plain, edited = continue_greedily(branches, [IDS[START:]] * 2, lambda chosen: len(chosen) > 4)

    [stream] = run_branches([Branch(tape, START, edits)], [IDS[START:] + edited])
    assert model.network.logits(stream)[-5:-1].argmax(-1).tolist() == edited
    assert edited != plain


def test_the_neurons_of_experts_are_refused():
    with pytest.raises(InputError, match="mixture of experts"):
        edited_logits(pair("mixtral")[1], [UnitEdit(0, 1, onward(START))])
