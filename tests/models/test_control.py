"""Attention control, in our own forward pass and as hooks, against multiplying the eager pattern."""

import copy
import sys
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from tiny_models import FAMILIES, assert_close, dense, pair, random_ids
from transformers import StaticCache

import rag_circuits as rc
from rag_circuits.core.errors import InputError, ModelError
from rag_circuits.core.example import Example, Passage
from rag_circuits.core.graph_files import load_graph, save_graph
from rag_circuits.core.prompt import Control, Prompt, Region
from rag_circuits.models.control import attention_control, layer_rules
from rag_circuits.models.forward import Tape, attend, feed, record_prompt, step
from rag_circuits.models.generation import generate
from rag_circuits.models.prompts import Style, build_prompt
from rag_circuits.study.removal import removal_drops
from rag_circuits.tracing.interventions import intervene
from rag_circuits.tracing.method import Method
from rag_circuits.tracing.trace import trace

STRONG = Control(question=3, context=0.2, guidance=4, low=0.5)
NEUTRAL = Control(question=1, context=1, guidance=1)
REGIONS = {"t": Region.TEMPLATE, "p": Region.PASSAGE, "q": Region.QUESTION, "a": Region.ANSWER}
LAYOUTS = ["ttpppptpptqqqqttaaaaa", "tpptqqqtaaaaa", "tqqqtpppptaaaaa"]
PASSAGES = (Passage("Hesby is on the Aul. " * 3), Passage("Tarnwick is on the Dessel. " * 3))
EXAMPLE = Example("1", "Which river flows through the old and pleasant town of Tarnwick?", PASSAGES)


def made(layout, control=None):
    n = len(layout)
    passage = tuple(0 if letter == "p" else -1 for letter in layout)
    final = tuple(t for t, letter in enumerate(layout) if letter == "a")
    return Prompt(
        tuple(random_ids(n, n)), ("x",) * n, tuple(map(REGIONS.get, layout)), passage, 1, final, control
    )


def factors(layout, control, layer, depth):
    "The table in the docs, written out entry by entry."
    found, low = torch.ones(len(layout), len(layout)), layer < round(control.low * depth)
    for i, reader in enumerate(layout):
        for j, read in enumerate(layout):
            if low and reader == read == "q":
                found[i, j] *= control.question
            if low and read == "p" and (control.within_passages or i > layout.rindex("p")):
                found[i, j] *= control.context
            if not low and i >= layout.index("a") - 1 and read == "q":
                found[i, j] *= control.guidance
    return found


@contextmanager
def multiplied(hf, layout, control):
    "An eager copy of the model, whose patterns are multiplied after the softmax."
    eager = copy.deepcopy(hf)
    eager.set_attn_implementation("eager")
    source = sys.modules[type(hf).__module__]
    original = source.eager_attention_forward

    def attention(module, query, key, value, *args, **options):
        pattern = original(module, query, key, value, *args, **options)[1]
        pattern = pattern * factors(layout, control, module.layer_idx, hf.config.num_hidden_layers)
        pattern = pattern / pattern.sum(-1, keepdim=True) if control.renormalise else pattern
        values = value.repeat_interleave(query.shape[1] // value.shape[1], 1)
        return (pattern @ values).transpose(1, 2).contiguous(), pattern

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(source, "eager_attention_forward", attention)
        yield eager


@torch.no_grad()
def expected_logits(hf, layout, control):
    with multiplied(hf, layout, control) as eager:
        return eager(torch.tensor([made(layout).ids])).logits[0]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "control", [STRONG, replace(STRONG, renormalise=False), replace(STRONG, within_passages=True)]
)
def test_our_pass_equals_multiplying_the_eager_pattern(family, control):
    hf, model = pair(family)
    network, prompts = model.network, [made(layout, control) for layout in LAYOUTS]
    expected = [expected_logits(hf, layout, control) for layout in LAYOUTS]
    assert (expected[0] - expected_logits(hf, LAYOUTS[0], NEUTRAL)).abs().max() > 1e-2
    tapes = [Tape(network, len(prompt)).follow(prompt) for prompt in prompts]
    for tape, prompt, logits in zip(tapes, prompts, expected, strict=True):
        assert_close(network.logits(record_prompt(network, prompt).stream(len(network.blocks))), logits)
        feed(tape, prompt.ids[:-5])
    for t in range(-5, 0):  # cached, in a ragged batch
        assert_close(step(tapes, [[p.ids[t]] for p in prompts]), torch.stack([e[t] for e in expected]))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("layouts", [LAYOUTS[:1], LAYOUTS], ids=["alone", "padded"])
@torch.no_grad()
def test_hooks_equal_multiplying_the_eager_pattern(family, attention, layouts):
    hf, prompts = copy.deepcopy(pair(family)[0]), [made(layout) for layout in layouts]
    capped = getattr(hf.config, "attn_logit_softcapping", None)  # which fused attention ignores
    hf.set_attn_implementation("eager" if capped else attention)
    expected = torch.stack([expected_logits(hf, layout, STRONG)[-10:] for layout in layouts])
    pads = [len(layouts[0]) - len(layout) for layout in layouts]
    ids = torch.tensor([(0,) * pad + prompt.ids for pad, prompt in zip(pads, prompts, strict=True)])
    mask = (torch.arange(ids.shape[1]) >= torch.tensor(pads)[:, None]).long()
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    with attention_control(hf, prompts, STRONG):
        whole = hf(ids, attention_mask=mask, position_ids=positions, use_cache=False).logits
        cache, parts = None, []
        for a, b in [(0, -7), (-7, -5), *((t, t + 1 or None) for t in range(-5, 0))]:
            out = hf(
                ids[:, a:b],
                attention_mask=mask[:, :b],
                position_ids=positions[:, a:b],
                past_key_values=cache,
                use_cache=True,
            )
            cache, parts = out.past_key_values, [*parts, out.logits]
    assert_close(whole[:, -10:], expected)
    assert_close(torch.cat(parts, 1)[:, -10:], expected)


@torch.no_grad()
def test_hooks_line_up_with_a_static_cache(tiny_chat):
    hf, prompt = tiny_chat.hf, made(LAYOUTS[0])
    cache, ids = StaticCache(hf.config, max_cache_len=40), torch.tensor([prompt.ids])
    with attention_control(hf, [prompt], STRONG):
        logits = [hf(part, past_key_values=cache).logits[0] for part in (ids[:, :-1], ids[:, -1:])]
    assert_close(torch.cat(logits), expected_logits(hf, LAYOUTS[0], STRONG))


@torch.no_grad()
def test_the_model_is_restored_exactly_even_after_an_error():
    hf, prompt = pair(next(iter(FAMILIES)))[0], made(LAYOUTS[0])
    ids = torch.tensor([prompt.ids])
    before, hooks = hf(ids).logits, [len(m._forward_pre_hooks) for m in hf.modules()]
    with attention_control(hf, [prompt], NEUTRAL):
        assert torch.equal(hf(ids).logits, before)
    with pytest.raises(InputError, match="does not hold the prompt"), attention_control(hf, [prompt], STRONG):
        assert not torch.allclose(hf(ids).logits, before)
        hf(ids.flip(1))
    assert torch.equal(hf(ids).logits, before)
    assert [len(m._forward_pre_hooks) for m in hf.modules()] == hooks


def test_fused_decoding_applies_the_same_factors():
    "Float32 on a processor never takes that path, so this runs it in float64."
    attention = pair("llama")[1].network.blocks[0].attention
    q, k, v = (torch.randn(*shape, attention.head_dim).double() for shape in [(1, 4), (2, 20), (2, 20)])
    rules = layer_rules(made(LAYOUTS[0], STRONG), 2)[0]
    fused, strips = (attend(attention, q, k, v, rules=rules, decoding=decoding) for decoding in (True, False))
    assert_close(fused, strips)
    assert not torch.allclose(fused, attend(attention, q, k, v, decoding=True))


def answers(model, controls, **options):
    style = Style(prompt="reasoning", reasoning_tokens=12, answer_tokens=3)
    prompts = [build_prompt(model.tokenizer, EXAMPLE, replace(style, control=c)) for c in controls]
    found = dict(generate(model, prompts, style, **options))
    return [found[i] for i in range(len(prompts))]


def test_factors_of_one_change_no_token_and_arms_do_not_leak(tiny_chat):
    controls = [
        None,
        STRONG,
        NEUTRAL,
        replace(STRONG, within_passages=True),
        None,
        replace(STRONG, placebo=1),
    ]
    together = answers(tiny_chat, controls, for_tracing=True)
    assert together[0].prompt.ids == together[2].prompt.ids != together[1].prompt.ids
    for control, response in zip(controls, together, strict=True):
        [alone] = answers(tiny_chat, [control], for_tracing=True)
        assert alone.prompt == response.prompt
        torch.testing.assert_close(alone.tape.stream(2), response.tape.stream(2), atol=1e-4, rtol=0)


def test_both_ways_of_generating_agree(tiny_chat):
    style = Style(answer_tokens=8, control=STRONG)
    prompts = [
        build_prompt(tiny_chat.tokenizer, replace(EXAMPLE, passages=PASSAGES[:n]), style) for n in (2, 1)
    ]
    batch = tiny_chat.tokenizer.pad(
        {"input_ids": [list(p.ids) for p in prompts]}, padding_side="left", return_tensors="pt"
    )
    with attention_control(tiny_chat.hf, prompts, STRONG):
        theirs = tiny_chat.hf.generate(**batch, max_new_tokens=8, do_sample=False)[:, -8:].tolist()
    for i, response in generate(tiny_chat, prompts, style):
        assert list(response.prompt.ids[len(prompts[i]) :]) == theirs[i]


@pytest.mark.parametrize("graph", ["flow", "direct"])
@pytest.mark.parametrize("control", [STRONG, replace(STRONG, renormalise=False)])
def test_a_controlled_answer_is_traced_under_its_control(tiny_chat, tmp_path, graph, control):
    method = Method(graph=graph, view="token", max_edges=None, nodes=999)
    [response] = answers(tiny_chat, [control], for_tracing=True)
    traced = trace(tiny_chat, response, method)
    save_graph(traced.graph, tmp_path / "graph")
    prompt = load_graph(tmp_path / "graph").prompt
    assert prompt.control == control
    assert traced.credit.gap < 1e-4
    assert_close(dense(trace(tiny_chat, prompt, method).unpruned), dense(traced.unpruned))
    plain = trace(tiny_chat, replace(prompt, control=None), method)
    assert np.abs(plain.credit.tokens - traced.credit.tokens).max() > 1e-2
    with pytest.raises(InputError, match="attention control"):
        intervene(tiny_chat, traced.graph)


def test_removal_keeps_the_control(tiny_chat):
    def log_prob(passages):
        prompt = build_prompt(tiny_chat.tokenizer, replace(example, passages=passages), style)
        return trace(tiny_chat, prompt, Method(target="response")).log_prob

    example, style = replace(EXAMPLE, answer="the Dessel"), Style(control=replace(STRONG, placebo=0))
    expected = [log_prob(PASSAGES) - log_prob(kept) for kept in (PASSAGES[1:], PASSAGES[:1])]
    prompt = build_prompt(tiny_chat.tokenizer, example, style)
    assert removal_drops(tiny_chat, example, prompt, style) == pytest.approx(expected, abs=1e-3)


def test_explain_takes_a_control(tiny_chat):
    plain, steered = (
        rc.explain(tiny_chat, "Which?", PASSAGES, answer="Aul", control=c) for c in (None, STRONG)
    )
    assert steered.passages[0].share != pytest.approx(plain.passages[0].share, abs=1e-3)


def test_a_placebo_moves_what_is_read_and_nothing_else():
    layout = "t" * 40 + "p" * 9 + "t" + "p" * 5 + "tqqqqttaa"
    real, placebo, again, other = (
        [rule for rules in layer_rules(made(layout, replace(STRONG, placebo=seed)), 2) for rule in rules]
        for seed in (None, 0, 0, 1)
    )
    assert len(real) == 3
    for a, b, c, d in zip(real, placebo, again, other, strict=True):
        assert a.readers == b.readers
        assert torch.equal(a.log_factors.sort().values, b.log_factors.sort().values)
        assert torch.equal(b.log_factors, c.log_factors) and b.log_factors[0] == 0
        assert not torch.equal(a.log_factors, b.log_factors) and not torch.equal(b.log_factors, d.log_factors)


@pytest.mark.parametrize(
    "settings", [{"context": 0}, {"question": float("nan")}, {"guidance": "2"}, {"low": 8}, {"placebo": -1}]
)
def test_bad_settings_are_named(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        Control(**settings)


def test_hooks_refuse_what_they_cannot_do(tiny_chat, monkeypatch):
    prompts = [made(LAYOUTS[0])]
    for arguments, cause in [
        ((tiny_chat, prompts), "model.hf"),
        ((tiny_chat.hf, []), "at least one prompt"),
        ((tiny_chat.hf, prompts, Control(renormalise=False)), "only renormalise"),
    ]:
        with pytest.raises(InputError, match=cause), attention_control(*arguments):
            pass
    monkeypatch.setattr(tiny_chat.hf.config, "_attn_implementation_internal", "flex_attention")
    with pytest.raises(ModelError, match="flex_attention"), attention_control(tiny_chat.hf, prompts):
        pass
