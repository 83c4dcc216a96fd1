"""Our forward pass and our credits against plain Hugging Face models."""

import pytest
import torch
import transformers
from tiny_models import (
    FAMILIES,
    LONG,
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
from rag_circuits.models.architectures import TESTED
from rag_circuits.models.forward import Tape, feed, record, step
from rag_circuits.models.generation import Response
from rag_circuits.models.loading import load_model
from rag_circuits.tracing.method import Method
from rag_circuits.tracing.trace import trace

IDS = random_ids(LONG)
PLAIN = Method(target="response")
each_family = pytest.mark.parametrize("family", FAMILIES)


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
    assert set(TESTED) == set(FAMILIES)


@each_family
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


@each_family
def test_decoding_a_ragged_batch(family):
    hf, model = pair(family)
    sequences = [random_ids(length, seed=length) for length in (8, 42, LONG)]  # one crosses the window
    expected = [their_logits(hf, ids) for ids in sequences]
    tapes = [Tape(model.network, len(ids)) for ids in sequences]
    for tape, ids in zip(tapes, sequences, strict=True):
        feed(tape, ids[:-7])
    for sizes in [(1, 1, 1), (3, 1, 1), (1, 1, 4), (1, 1, 1)]:
        chunks = [ids[len(t.ids) :][:n] for t, ids, n in zip(tapes, sequences, sizes, strict=True)]
        for logits, tape, theirs in zip(step(tapes, chunks), tapes, expected, strict=True):
            assert_close(logits, theirs[len(tape.ids) - 1], 2e-5)


@each_family
def test_log_probabilities(family):
    (hf, model), span = pair(family), list(range(LONG - 6, LONG))
    theirs = their_logits(hf, IDS).log_softmax(-1)[[t - 1 for t in span], [IDS[t] for t in span]]
    assert_close(log_probs(model.network, IDS, span), theirs)
    assert_close(trace(model, answered(IDS)).log_prob, theirs.sum())


@each_family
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


@each_family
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


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("mistral", {"sliding_window": 40}),
        ("granite", {"attention_multiplier": 0.2}),
        ("phi3", {}),
        ("starcoder2", {}),
    ],
)
def test_other_architectures_of_the_same_shape_are_right(model_type, changes):
    hf = other(model_type, **changes)
    model = load_model(hf)
    assert not model.tested
    assert_right(hf, model)


_T5 = transformers.T5Config(vocab_size=96, d_model=16, d_kv=4, d_ff=16, num_layers=1, num_heads=2)
_DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
MISFITS = {
    "layers without rotation": lambda: other("smollm3", no_rope_layers=[1, 0, 1]),
    "a scaled residual": lambda: other("granite", residual_multiplier=0.5),
    "scaled logits": lambda: other("granite", logits_scaling=4.0),
    "norms after the blocks": lambda: other("olmo2"),
    "partial rotation": lambda: other("gpt_neox"),
    "experts": lambda: other("mixtral"),
    "parallel blocks": lambda: other("cohere"),
    "shifted positions": lambda: other("opt", ffn_dim=40, word_embed_proj_dim=32),
    "an encoder": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SIZES)),
    "an encoder and a decoder": lambda: transformers.T5ForConditionalGeneration(_T5),
    "no attention": lambda: other("mamba"),
    "attention both ways": lambda: random_hf("gemma3_text", use_bidirectional_attention=True),
    "rotation that depends on length": lambda: random_hf("llama", rope_parameters=_DYNAMIC),
    "no unembedding": lambda: random_hf("llama").model,
    "no weights": lambda: random_hf("llama").to("meta"),
    "untested and in bfloat16": lambda: other("mistral").bfloat16(),
}


@pytest.mark.parametrize("misfit", MISFITS)
def test_a_model_that_does_not_fit_is_refused_in_one_line(misfit):
    hf = MISFITS[misfit]()
    with pytest.raises(ModelError, match=type(hf).__name__) as caught:
        load_model(hf)
    assert "\n" not in str(caught.value)


def test_a_model_that_differs_only_on_long_prompts_is_refused_on_them():
    hf = other("granite", sliding_window=40)  # Granite has no window, and nothing tells us so
    model = load_model(hf)
    short = trace(model, answered(IDS[:40]), PLAIN).credit
    assert short.tokens.sum() == pytest.approx(span_value(hf, IDS[:40], range(34, 40)), abs=1e-4)
    with pytest.raises(ModelError, match="differs from its own"):
        trace(model, answered(IDS))
