"""Tiny random models of each architecture, with every option switched on, and prompts of random tokens."""

from copy import deepcopy
from functools import cache

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rag_circuits.core.prompt import Prompt, Region
from rag_circuits.models.forward import Tape, feed
from rag_circuits.models.loading import load_model
from rag_circuits.transcoders.sets import TranscoderSet

VOCABULARY = 96
LONG = 150  # more than two strips of attention, and than every sliding window
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,  # not hidden_size / num_attention_heads
    "max_position_embeddings": 1024,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"], "sliding_window": 37}
_GEMMA = {**SIZES, **_WINDOWS, "query_pre_attn_scalar": 5, "attention_bias": True}
_CAPS = {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0}
_LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 256}
_TWO_TABLES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {"rope_type": "linear", "rope_theta": 5000.0, "factor": 8.0},
}
_GPT2 = {
    "vocab_size": VOCABULARY,
    "n_embd": 24,
    "n_inner": 40,
    "n_layer": 3,
    "n_head": 4,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
FAMILIES = {
    "llama": {**SIZES, "attention_bias": True, "mlp_bias": True, "rope_parameters": _LLAMA3},
    "qwen2": {**SIZES, **_WINDOWS, "use_sliding_window": True, "rope_parameters": _YARN},
    "qwen3": {**SIZES, **_WINDOWS, "use_sliding_window": True, "tie_word_embeddings": True},
    "gemma2": {**_GEMMA, **_CAPS},
    "gemma3_text": {**_GEMMA, "final_logit_softcapping": 2.0, "rope_parameters": _TWO_TABLES},
    "gpt2": {**_GPT2, "scale_attn_by_inverse_layer_idx": True},
}
_LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.3, 1.7],
    "long_factor": [1.5, 4.0, 9.0],
    "original_max_position_embeddings": 40,
}
_MULTIPLIERS = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.2}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "mlp_only_layers": [1]}
# These differ from a family above in a few parts, so only the tests of those parts run on them.
RELATIVES = {
    "smollm3": {**SIZES, "no_rope_layers": [1, 0, 1], "use_sliding_window": True, "sliding_window": 37},
    "mistral": {**SIZES, "sliding_window": 37},
    "phi3": {
        **SIZES,
        "hidden_size": 32,
        "rope_parameters": _LONG_ROPE,
        "original_max_position_embeddings": 40,
        "sliding_window": 90,
    },
    "granite": {**SIZES, **_MULTIPLIERS, "logits_scaling": 2.5, "mlp_bias": True, "attention_bias": True},
    "olmo2": {**SIZES, "attention_bias": True},
    "mixtral": {**SIZES, "sliding_window": 37, "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {**SIZES, **_EXPERTS, "use_sliding_window": True, "sliding_window": 37},
}


@torch.no_grad()
def randomise(hf, seed=0):
    "Give every parameter, norm gains and biases too, a value that matters."
    generator = torch.Generator().manual_seed(seed)
    for parameter in hf.parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.copy_(0.2 * noise + (parameter if parameter.dim() == 1 else 0))
    return hf.eval()


def random_hf(model_type, **changes):
    "A plain Hugging Face model with eager attention."
    config = AutoConfig.for_model(
        model_type, **{**deepcopy((FAMILIES | RELATIVES).get(model_type, SIZES)), **changes}
    )
    return randomise(AutoModelForCausalLM.from_config(config, attn_implementation="eager"))


@cache
def pair(family):
    "A plain model, and the same weights loaded for tracing. Tests must change neither."
    return random_hf(family), load_model(random_hf(family))


def random_ids(length, seed=0):
    return [1, *np.random.default_rng(seed).integers(3, VOCABULARY, length - 1).tolist()]


def answered(ids, response=6, final=2):
    "These tokens as a sink, two passages, a question of four tokens and a response."
    context = len(ids) - 5 - response
    regions = [
        Region.TEMPLATE,
        *[Region.PASSAGE] * context,
        *[Region.QUESTION] * 4,
        *[Region.ANSWER] * response,
    ]
    passage = [-1, *(2 * t // context for t in range(context)), *[-1] * (4 + response)]
    pieces, last = tuple(f" t{i}" for i in ids), tuple(range(len(ids) - final, len(ids)))
    return Prompt(tuple(ids), pieces, tuple(regions), tuple(passage), 2, last)


@torch.no_grad()
def centred_logits(hf, ids):
    "A plain model's logits before any soft cap, less their mean."
    seen = []
    with hf.get_output_embeddings().register_forward_hook(
        lambda module, args, out: seen.append(out[0].clone())
    ):
        hf(torch.tensor([ids]), use_cache=False)
    return (seen[0] - seen[0].mean(-1, keepdim=True)) / getattr(hf.config, "logits_scaling", 1)


def log_probs(network, ids, positions):
    "The log-probability of the token at each of `positions`, from one plain pass of ours."
    at = torch.tensor(positions)
    logits = network.logits(feed(Tape(network, len(ids)), ids)[at - 1])
    return logits.log_softmax(-1)[range(len(at)), torch.tensor(ids)[at]]


def span_value(hf, ids, span):
    "The target for these positions, from a plain model."
    logits = centred_logits(hf, ids)
    return sum(float(logits[t - 1, ids[t]]) for t in span)


def assert_close(actual, expected, tolerance=1e-4):
    "Equal within `tolerance` of the largest expected value, which must not be zero."
    actual, expected = (np.asarray(x, dtype=float) for x in (actual, expected))
    assert np.abs(expected).max() > 0
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def random_transcoders(model, reads="gained", *, skip=False, jump=False, features=20):
    "Each layer's random weights, and the set that holds them."
    generator, width = torch.Generator().manual_seed(1), len(model.network.norm.gain)
    shapes = {"W_enc": (width, features), "b_enc": (features,), "W_dec": (features, width), "b_dec": (width,)}
    shapes |= {"W_skip": (width, width)} if skip else {}
    weights = [
        {name: 0.15 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}
        | ({"threshold": 0.5 * torch.rand(features, generator=generator)} if jump else {})
        for _ in model.network.blocks
    ]
    return weights, TranscoderSet(model, weights.__getitem__, name="random", reads=reads)


def dense(graph):
    "The adjacency matrix, with a row for each target."
    matrix = np.zeros((len(graph.nodes),) * 2)
    np.add.at(matrix, (graph.edges["target"], graph.edges["source"]), graph.edges["weight"])
    return matrix


def labelled(graph):
    "Each edge's weight, under the (kind, position, layer, index) of its source and of its target."
    labels = graph.nodes[["kind", "position", "layer", "index"]].tolist()
    return {(labels[source], labels[target]): weight for source, target, weight, _ in graph.edges.tolist()}
