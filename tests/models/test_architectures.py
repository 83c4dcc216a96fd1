"""Our forward pass and our credits against plain Hugging Face models."""

import numpy as np
import pytest
import torch
import transformers
from tiny_models import (
    FAMILIES,
    LONG,
    RELATIVES,
    SIZES,
    answered,
    assert_close,
    log_probs,
    pair,
    random_hf,
    random_ids,
    randomise,
    span_value,
)

from rag_circuits.core.errors import InputError, ModelError
from rag_circuits.models import architectures, loading
from rag_circuits.models.architectures import TESTED
from rag_circuits.models.forward import Tape, feed, record, step
from rag_circuits.models.generation import Job, Response, decode_plainly
from rag_circuits.models.loading import load_generator, load_model
from rag_circuits.models.network import Linear, _has_onednn, packing_pays
from rag_circuits.tracing.method import Method
from rag_circuits.tracing.trace import trace

IDS = random_ids(LONG)
PLAIN = Method(target="response")
each_family = pytest.mark.parametrize("family", FAMILIES)
every_family = pytest.mark.parametrize("family", FAMILIES | RELATIVES)


@torch.no_grad()
def their_logits(hf, ids):
    return hf(torch.tensor([ids]), use_cache=False).logits[0]


def assert_right(hf, model):
    "The logits are the plain model's, and the credits add up to its target."
    credit = trace(model, answered(IDS), PLAIN).credit
    assert_close(model.network.logits(feed(Tape(model.network, LONG), IDS)), their_logits(hf, IDS), 2e-5)
    expected = pytest.approx(span_value(hf, IDS, range(LONG - 6, LONG)), rel=1e-4, abs=1e-4)
    assert credit.target == expected
    assert credit.tokens.sum() == expected


def test_the_families_called_tested_are_those_tested_here():
    assert set(TESTED) == set(FAMILIES | RELATIVES)


@every_family
def test_logits_and_conservation(family):
    assert_right(*pair(family))


@pytest.mark.parametrize(
    ("family", "without"),
    [
        ("qwen2", {"sliding_window": 38}),
        ("qwen3", {"sliding_window": 38}),
        ("gemma2", {"sliding_window": 38}),
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"final_logit_softcapping": None}),
        ("gemma3_text", {"sliding_window": 38}),
        ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": False}),
        ("smollm3", {"no_rope_layers": [1, 1, 1]}),
        ("mistral", {"sliding_window": 38}),
        ("phi3", {"original_max_position_embeddings": 200}),
        ("granite", {"residual_multiplier": 1.0}),
        ("mixtral", {"num_experts_per_tok": 3}),
        ("qwen3_moe", {"norm_topk_prob": True}),
    ],
)
def test_the_options_of_the_tiny_models_matter(family, without):
    difference = their_logits(pair(family)[0], IDS) - their_logits(random_hf(family, **without), IDS)
    assert difference.abs().max() > 1e-2


@each_family
@pytest.mark.parametrize("keep", ["cache", "inputs", "all"])
def test_a_prompt_fed_in_chunks(family, keep):
    hf, model = pair(family)
    tape = Tape(model.network, LONG, keep)
    streams = [feed(tape, IDS[a:b]) for a, b in [(0, 1), (1, 70), (70, 71), (71, 147), (147, LONG)]]
    assert_close(model.network.logits(torch.cat(streams)), their_logits(hf, IDS), 2e-5)


@every_family
def test_decoding_a_ragged_batch(family):
    hf, model = pair(family)
    sequences = [
        random_ids(length, seed=length) for length in (8, 42, LONG)
    ]  # one crosses the window, and Phi-3's 40
    tapes = [Tape(model.network, len(ids)) for ids in sequences]
    for tape, ids in zip(tapes, sequences, strict=True):
        feed(tape, ids[:-7])
    for sizes in [(1, 1, 1), (3, 1, 1), (1, 1, 4), (1, 1, 1)]:
        chunks = [ids[len(t.ids) :][:n] for t, ids, n in zip(tapes, sequences, sizes, strict=True)]
        for logits, tape in zip(step(tapes, chunks), tapes, strict=True):
            assert_close(logits, their_logits(hf, tape.ids)[-1], 2e-5)


@each_family
def test_log_probabilities(family):
    (hf, model), span = pair(family), list(range(LONG - 6, LONG))
    theirs = their_logits(hf, IDS).log_softmax(-1)[[t - 1 for t in span], [IDS[t] for t in span]]
    assert_close(log_probs(model.network, IDS, span), theirs)
    assert_close(trace(model, answered(IDS)).log_prob, theirs.sum())


@every_family
@pytest.mark.parametrize("graph", ["flow", "direct"])
def test_a_tape_of_inputs_traces_as_a_full_tape(family, graph):
    model, method = (
        pair(family)[1],
        Method(graph=graph, view="token", nodes=LONG, target="response", pass_back=True),
    )
    full, lean = (
        trace(model, Response(answered(IDS), tape=record(model.network, IDS, keep=keep)), method)
        for keep in ("all", "inputs")
    )
    assert_close(lean.credit.tokens, full.credit.tokens, 1e-5)
    assert_close(lean.unpruned.edges["weight"], full.unpruned.edges["weight"], 1e-5)


@every_family
def test_bfloat16_stays_near_float32(family):
    hf, model = pair(family)
    rough, exact = (trace(m, answered(IDS), PLAIN).credit for m in (load_model(hf, dtype="bfloat16"), model))
    assert_close(rough.tokens, exact.tokens, 0.15)


def test_a_prompt_beyond_the_window_is_refused():
    with pytest.raises(InputError, match=r"1,025 tokens.*window is 1,024"):
        trace(pair("gpt2")[1], answered(random_ids(1025)))


@pytest.mark.parametrize(
    ("family", "unread"),
    [
        ("llama", {"sliding_window": 40, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}),
        ("gpt2", {"sliding_window": 40}),
        ("qwen2", {"use_sliding_window": False, "layer_types": None}),
        ("gemma3_text", {"attn_logit_softcapping": 1.5}),
    ],
)
def test_settings_that_a_model_ignores_are_ignored(family, unread):
    hf = random_hf(family, **unread)
    assert_right(hf, load_model(hf))


def test_multimodal_gemma_is_traced_on_text(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=FAMILIES["gemma3_text"],
        vision_config={**vision, "image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    hf = randomise(transformers.Gemma3ForConditionalGeneration(config))
    hf.save_pretrained(tmp_path)
    model = load_model(tmp_path, dtype="float32", device="cpu")
    assert model.tested
    assert_right(hf, model)


def other(model_type, **changes):
    return random_hf(model_type, **{"hidden_size": 32, **changes})


def test_another_architecture_of_the_same_shape_is_right():
    hf = other("starcoder2")
    model = load_model(hf)
    assert not model.tested
    assert_right(hf, model)


_T5 = transformers.T5Config(vocab_size=96, d_model=16, d_kv=4, d_ff=16, num_layers=1, num_heads=2)
_DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
MISFITS = {
    "parallel residuals": lambda: other("gpt_neox"),
    "a shared expert": lambda: other("qwen2_moe", num_experts=4, moe_intermediate_size=16),
    "parallel blocks": lambda: other("cohere"),
    "shifted positions": lambda: other("opt", ffn_dim=40, word_embed_proj_dim=32),
    "an encoder": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SIZES)),
    "an encoder and a decoder": lambda: transformers.T5ForConditionalGeneration(_T5),
    "no attention": lambda: other("mamba"),
    "attention both ways": lambda: random_hf("gemma3_text", use_bidirectional_attention=True),
    "rotation that depends on length": lambda: random_hf("llama", rope_parameters=_DYNAMIC),
    "no unembedding": lambda: random_hf("llama").model,
    "no weights": lambda: random_hf("llama").to("meta"),
    "untested and in bfloat16": lambda: other("starcoder2").bfloat16(),
}


@pytest.mark.parametrize("misfit", MISFITS)
def test_a_model_that_does_not_fit_is_refused_in_one_line(misfit):
    hf = MISFITS[misfit]()
    with pytest.raises(ModelError, match=type(hf).__name__) as caught:
        load_model(hf)
    assert "\n" not in str(caught.value)


def test_a_model_that_differs_only_on_long_prompts_is_refused_on_them(monkeypatch):
    monkeypatch.setattr(architectures, "TESTED", ())
    monkeypatch.setattr(loading, "TESTED", ())
    hf = other("granite", sliding_window=40)  # Granite has no window, and nothing would tell us so
    model = load_model(hf)
    short = trace(model, answered(IDS[:40]), PLAIN).credit
    assert short.tokens.sum() == pytest.approx(span_value(hf, IDS[:40], range(34, 40)), abs=1e-4)
    with pytest.raises(ModelError, match="differs from its own"):
        trace(model, answered(IDS))


@pytest.mark.parametrize("keep", ["inputs", "all"])
def test_a_tape_that_grows_past_the_short_rotary_range_is_run_again(keep):
    model = pair("phi3")[1]
    tape = Tape(model.network, LONG, keep)
    feed(tape, IDS[:30])
    feed(tape, IDS[30:])
    grown, whole = trace(model, Response(answered(IDS), tape=tape), PLAIN), trace(model, answered(IDS), PLAIN)
    assert_close(grown.credit.tokens, whole.credit.tokens, 1e-5)
    del tape.ids[20:]
    assert_close(model.network.logits(feed(tape, IDS[20:25])), their_logits(pair("phi3")[0], IDS[:25])[20:])


@pytest.mark.parametrize("family", ["mixtral", "olmo2", "granite"])
def test_each_embeddings_credit_is_autograds_on_the_frozen_model(family):
    "A sum can be right while its parts are wrong, so the parts are checked on the model's own modules."
    hf, ids, seen = random_hf(family), IDS[:30], []

    def frozen_norm(module, args, out):
        return (
            args[0]
            * args[0].square().mean(-1, keepdim=True).add(module.variance_epsilon).rsqrt().detach()
            * module.weight
        )

    for name, module in hf.named_modules():
        if name.endswith("norm"):
            module.register_forward_hook(frozen_norm)
        if name.endswith(("q_proj", "k_proj")):
            module.register_forward_hook(lambda module, args, out: out.detach())
        if name.endswith("mlp.gate"):
            module.register_forward_hook(lambda module, args, out: tuple(part.detach() for part in out))
        if name.endswith("act_fn"):
            module.register_forward_hook(lambda module, args, out: args[0] * args[0].sigmoid().detach())
        if name.endswith(".mlp"):  # a product of two factors, each of which gets half
            module.register_forward_hook(lambda module, args, out: (out + out.detach()) / 2)
    hf.get_input_embeddings().register_forward_hook(lambda module, args, out: seen.append(out))
    logits = hf(torch.tensor([ids])).logits[0]
    target = (logits - logits.mean(-1, keepdim=True))[range(23, 29), ids[24:]].sum()
    expected = (seen[0] * torch.autograd.grad(target, seen)[0]).sum(-1)[0].detach()
    assert_close(trace(pair(family)[1], answered(ids), PLAIN).credit.embedding, expected)


def test_a_feature_graph_of_experts_is_refused():
    with pytest.raises(InputError, match="without experts"):
        trace(pair("mixtral")[1], answered(IDS), Method(graph="feature"))


@pytest.mark.parametrize(
    ("model_type", "changes", "cause"),
    [
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantised"),
        ("llama", {"rope_parameters": _DYNAMIC}, "rotary frequencies"),
        ("cohere", {"hidden_size": 32}, "can't trace"),
        ("mamba", {}, "can't trace"),
        ("starcoder2", {"hidden_size": 32}, "can't load"),  # it would be traced, and only lacks its weights
    ],
)
def test_a_model_is_refused_from_its_configuration_alone(tmp_path, model_type, changes, cause):
    transformers.AutoConfig.for_model(model_type, **SIZES | changes).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=cause):
        load_model(tmp_path)


@pytest.mark.parametrize("model_type", ["cohere", "mamba"])
def test_a_model_that_cannot_be_traced_still_generates(tmp_path, model_type):
    (hf := other(model_type)).save_pretrained(tmp_path)
    ids, written = IDS[:9], []

    def greedy(logits):
        written.append(int(logits.argmax()))
        return written[-1:] if len(written) < 4 else []

    jobs = {0: Job(np.array(ids), 13, greedy)}
    assert list(decode_plainly(load_generator(tmp_path).hf, jobs)) == [(0, None)]
    assert written == their_logits(hf, ids + written)[8:-1].argmax(-1).tolist()


@pytest.mark.skipif(
    not _has_onednn() or packing_pays(), reason="for x86 processors whose weights stay unpacked"
)
def test_a_row_is_multiplied_to_the_same_bits_alone_and_in_a_batch():
    weight, rows = torch.randn(2, 300, 960, generator=torch.Generator().manual_seed(0))
    linear = Linear(weight).pack()
    assert all(torch.equal(linear(rows[:count]), linear(rows)[:count]) for count in (1, 2, 7, 129))
