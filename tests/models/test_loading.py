import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import FAMILIES, answered, assert_close, pair, random_hf, random_ids
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from rag_circuits.core.errors import InputError, ModelError
from rag_circuits.models.loading import load_model
from rag_circuits.tracing.trace import trace

PROMPT = answered(random_ids(50))


def snapshot(hf):
    return {
        "modules": [(n, m, m.training, len(m._forward_hooks), set(vars(m))) for n, m in hf.named_modules()],
        "weights": [
            (n, id(p), p.requires_grad, p.grad, p.dtype, p.tolist()) for n, p in hf.named_parameters()
        ],
        "buffers": [(n, b.dtype, b.tolist()) for n, b in hf.named_buffers()],
        "config": (hf.config.to_dict(), hf.config._attn_implementation),
    }


@pytest.mark.parametrize("family", FAMILIES)
def test_a_users_model_is_left_as_it_was(family):
    hf = random_hf(family).train()
    hf.set_attn_implementation("eager" if family == "gemma2" else "sdpa")
    hf.get_input_embeddings().requires_grad_(False)

    def output():
        torch.manual_seed(0)
        return hf(torch.tensor([PROMPT.ids])).logits

    logits, before = output(), snapshot(hf)
    trace(load_model(hf, dtype="bfloat16"), PROMPT)
    credit = trace(load_model(hf), PROMPT).credit
    assert snapshot(hf) == before
    assert torch.equal(output(), logits)
    assert_close(credit.tokens, trace(pair(family)[1], PROMPT).credit.tokens, 1e-6)


def test_a_users_weights_are_shared_not_copied():
    hf = random_hf("llama")
    ours = load_model(hf).network.blocks[1].mlp.down.weight
    assert ours.data_ptr() == hf.model.layers[1].mlp.down_proj.weight.data_ptr()


def two_words():
    "A tokenizer for TransformerLens, which wants one."
    words = Tokenizer(WordLevel({"<s>": 0, "</s>": 1}, unk_token="</s>"))
    return PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>", eos_token="</s>")


@pytest.mark.parametrize("family", FAMILIES)
def test_every_route_gives_the_same_model(family, tmp_path):
    from transformer_lens.model_bridge import TransformerBridge

    hf, model = pair(family)
    hf.save_pretrained(tmp_path)
    bridge = TransformerBridge.boot_transformers(str(tmp_path), tokenizer=two_words(), device="cpu")
    for same in (load_model(tmp_path, dtype="float32", device="cpu"), load_model(bridge)):
        assert same.revision == model.revision
        assert_close(trace(same, PROMPT).credit.tokens, trace(model, PROMPT).credit.tokens, 1e-5)
    for source in (hf, tmp_path):
        rough = load_model(source, dtype="bfloat16", device="cpu")
        assert (rough.revision, rough.identity["dtype"]) == (model.revision, "bfloat16")


def test_the_revision_follows_any_one_weight_and_the_configuration():
    hf = random_hf("llama", vocab_size=2000)
    revisions = [load_model(hf).revision]
    for parameter in (
        hf.model.embed_tokens.weight,
        hf.model.layers[1].mlp.up_proj.weight,
        hf.model.norm.weight,
    ):
        parameter.data.view(-1)[17] *= 1.05
        revisions.append(load_model(hf).revision)
    revisions += [load_model(random_hf("gemma2", sliding_window=n)).revision for n in (30, 31)]
    assert len(set(revisions)) == len(revisions)


def test_the_tokenizer_comes_with_the_model(tiny_chat, chat_tokenizer):
    assert tiny_chat.tokenizer.chat_template == chat_tokenizer.chat_template
    assert pair("llama")[1].tokenizer is None
    assert load_model(pair("llama")[0], tokenizer=chat_tokenizer).tokenizer is chat_tokenizer


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (lambda: 7, {}, "not int"),
        (lambda: torch.nn.Linear(2, 2), {}, "not Linear"),
        (lambda: pair("llama")[0], {"dtype": "int8"}, "unknown number type 'int8'"),
        (lambda: pair("llama")[0], {"device": "abacus"}, "can't use device 'abacus'"),
        (lambda: pair("llama")[1].bridge, {"dtype": "float32"}, "keeps its own device"),
    ],
)
def test_bad_arguments(source, options, message):
    with pytest.raises(InputError, match=message):
        load_model(source(), **options)


def lose_a_weight(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def widen(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 64}))


@pytest.mark.parametrize(
    "damage",
    [
        shutil.rmtree,
        lose_a_weight,
        widen,
        lambda folder: (folder / "config.json").unlink(),
        lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"),
        lambda folder: (folder / "tokenizer.json").write_text("{"),
    ],
)
def test_a_damaged_folder_is_refused_in_one_line(damage, tmp_path):
    pair("llama")[0].save_pretrained(tmp_path)
    damage(tmp_path)
    with pytest.raises(ModelError, match="can't load") as caught:
        load_model(tmp_path)
    assert "\n" not in str(caught.value)
    assert str(tmp_path) in str(caught.value)
