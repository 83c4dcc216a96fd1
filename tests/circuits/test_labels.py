"""Labels for units: the tokens that they promote, and the index of where they fire."""

import json
from dataclasses import replace

import pytest
import safetensors.numpy
import torch
from tiny_models import pair, random_transcoders

from rag_circuits.circuits import unit_index
from rag_circuits.circuits.labels import UnitLabel, label_units
from rag_circuits.circuits.unit_index import UnitIndex, marked_context
from rag_circuits.core.access import Access
from rag_circuits.core.conversion import to_networkx
from rag_circuits.core.errors import InputError
from rag_circuits.core.example import Example, Passage
from rag_circuits.core.graph import NodeKind
from rag_circuits.models.prompts import build_prompt
from rag_circuits.report.exports import to_neuronpedia
from rag_circuits.tracing.method import Method
from rag_circuits.tracing.trace import trace

TEXTS = [
    "Staff in Germany may carry over 10 days.",
    "Refunds take five working days",
    "The Pro plan costs 12 euros a month",
    "Passwords expire after ninety days, or sooner",
    "Parcels ship from Leeds",
]


@pytest.fixture(scope="module")
def index(tiny_chat):
    return UnitIndex.build(tiny_chat, TEXTS)


def as_ids(tokens):
    return [int(token.removeprefix("#")) for token in tokens]


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
@torch.no_grad()
def test_a_neuron_promotes_what_the_models_own_norms_and_unembedding_make_of_it(family):
    hf, model = pair(family)
    if family == "gpt2":
        written = hf.transformer.h[1].mlp.c_proj.weight[7]
        normed = hf.transformer.ln_f(written) - hf.transformer.ln_f.bias
    else:
        block = hf.model.layers[1]
        written = block.mlp.down_proj.weight[:, 7]
        if family == "gemma2":
            written = block.post_feedforward_layernorm(written)
        normed = hf.model.norm(written)
    logits = hf.lm_head.weight @ normed

    label = label_units(model, [(2, 0), (1, 7), (0, 3)])[1]
    assert as_ids(label.promotes) == logits.topk(5).indices.tolist()
    assert as_ids(label.suppresses) == (-logits).topk(5).indices.tolist()
    assert label.contexts == ()


@torch.no_grad()
def test_a_feature_promotes_what_its_decoder_does():
    hf, model = pair("gemma2")
    weights, transcoders = random_transcoders(model)
    logits = hf.lm_head(hf.model.norm(weights[2]["W_dec"][4]))
    [label] = label_units(model, [(2, 4)], transcoders)
    assert as_ids(label.promotes) == logits.topk(5).indices.tolist()


def test_a_negative_activation_turns_the_label():
    label = UnitLabel(("up",), ("down",), ("high",), ("low",))
    assert label.at(0.5) == label
    assert label.at(-0.5) == UnitLabel(("down",), ("up",), ("low",), ("high",))


@pytest.mark.parametrize("unit", [(3, 0), (-1, 0), (0, 40), (0, -1)])
def test_a_unit_that_does_not_exist_is_refused(unit):
    with pytest.raises(InputError, match="there is no"):
        label_units(pair("llama")[1], [unit])


def test_no_units_have_no_labels_and_an_experts_neurons_are_refused():
    assert label_units(pair("llama")[1], []) == []
    with pytest.raises(InputError, match="experts"):
        label_units(pair("mixtral")[1], [(0, 0)])


@torch.no_grad()
def neuron_activations(model, ids):
    "The last layer's neurons after the sink, from Hugging Face's own pass."
    seen = []
    down = model.hf.model.layers[-1].mlp.down_proj
    with down.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0][0])):
        model.hf.model(torch.tensor([[model.tokenizer.bos_token_id, *ids]]))
    return seen[0][1:]


@pytest.mark.parametrize("stretch", [512, 4])
def test_the_index_holds_each_neurons_highest_peaks_from_different_texts(tiny_chat, monkeypatch, stretch):
    monkeypatch.setattr(unit_index, "_STRETCH", stretch)
    monkeypatch.setattr(unit_index, "_FIRST_SWEEP", 10)
    built = UnitIndex.build(tiny_chat, iter([*TEXTS, TEXTS[0], " "]))
    assert built.texts == len(TEXTS)

    runs = []
    for text in TEXTS:
        ids = tiny_chat.tokenizer.encode(text)
        parts = [neuron_activations(tiny_chat, ids[at : at + stretch]) for at in range(0, len(ids), stretch)]
        runs.append(([tiny_chat.tokenizer.decode([token]) for token in ids], torch.cat(parts)))

    def expected(number, sign):
        peaks = []
        for pieces, activations in runs:
            size, position = (sign * activations[:, number]).max(0)
            peaks.append((float(size), marked_context(pieces, int(position))))
        return tuple(context for size, context in sorted(peaks, reverse=True)[:3] if size > 0)

    labels = label_units(tiny_chat, [(1, number) for number in range(32)], index=built)
    for number, label in enumerate(labels):
        assert label.contexts == expected(number, 1)
        assert label.negative_contexts == expected(number, -1)


def test_a_feature_that_never_fires_has_no_contexts(tiny_chat):
    weights, transcoders = random_transcoders(tiny_chat)
    weights[1]["b_enc"][:2] = torch.tensor([-100.0, 100.0])
    built = UnitIndex.build(tiny_chat, TEXTS, transcoders)
    dead, busy = label_units(tiny_chat, [(1, 0), (1, 1)], transcoders, built)
    assert dead.contexts == ()
    assert len(busy.contexts) == 3
    assert busy.negative_contexts == ()


def test_a_context_is_one_line_and_marks_a_whole_character():
    assert marked_context(["a", "\r\n", " 語", "", "b"], 3) == "a↵ ⟦語⟧b"
    assert marked_context(["a", "\n", "b"], 1) == "a⟦↵⟧b"


def test_an_index_refuses_other_weights_and_other_units(tiny_chat, index):
    with pytest.raises(InputError, match="other weights"):
        label_units(replace(tiny_chat, revision="other"), [(0, 0)], index=index)
    with pytest.raises(InputError, match="of neurons, not the features"):
        label_units(tiny_chat, [(0, 0)], random_transcoders(tiny_chat)[1], index)


@pytest.mark.parametrize(
    ("texts", "message"), [([], "no text"), ([" "], "no text"), ("one", "not one string"), ([3], "text 1")]
)
def test_bad_texts_are_refused(tiny_chat, texts, message):
    with pytest.raises(InputError, match=message):
        UnitIndex.build(tiny_chat, texts)


def test_a_saved_index_is_the_same_and_no_more_open_than_its_source(tiny_chat, index, tmp_path):
    index.save(tmp_path / "private")
    loaded = UnitIndex.load(tmp_path / "private")
    units = [(0, 3), (1, 31)]
    assert label_units(tiny_chat, units, index=loaded) == label_units(tiny_chat, units, index=index)
    assert (tmp_path / "private").stat().st_mode & 0o077 == 0

    log = tmp_path / "log.jsonl"
    log.touch()
    log.chmod(0o640)
    index.save(tmp_path / "shared", Access.of(log))
    assert (tmp_path / "shared").stat().st_mode & 0o037 == 0


def test_a_damaged_or_newer_file_is_refused(index, tmp_path):
    path = tmp_path / "index"
    replace(index, quotes=index.quotes[:2]).save(path)
    with pytest.raises(InputError, match="out of range"):
        UnitIndex.load(path)
    safetensors.numpy.save_file({}, path, {"rag_circuits.unit index": json.dumps({"version": 2})})
    with pytest.raises(InputError, match="upgrade"):
        UnitIndex.load(path)


def test_a_graph_of_units_is_exported_with_the_tokens_that_each_pushes_for(tiny_chat):
    example = Example("1", "Which river?", (Passage("It is on the Dessel."),), answer="Dessel")
    prompt = build_prompt(tiny_chat.tokenizer, example)
    graph = trace(tiny_chat, prompt, Method(graph="feature", view="unit", nodes=16)).graph
    exported = to_neuronpedia(graph)
    converted = to_networkx(graph)

    signs = set()
    for number, (kind, _, layer, unit, activation) in enumerate(graph.nodes.tolist()):
        if kind == NodeKind.UNIT:
            tokens = label_units(tiny_chat, [(layer, unit)])[0].at(activation).promotes
            assert converted.nodes[number]["promotes"] == ", ".join(map(repr, tokens))
            assert exported["nodes"][number]["clerp"].startswith("Promotes “")
            signs.add(activation > 0)
    assert signs == {True, False}
    assert "unit_tokens" not in exported["metadata"]["generation_settings"]["rag_circuits"]
