"""The default target, against its definition worked out on a plain Hugging Face model."""

from dataclasses import replace

import pytest
import torch
from tiny_models import FAMILIES, LONG, answered, centred_logits, pair, random_ids

from rag_circuits.core.prompt import Region
from rag_circuits.tracing import targets
from rag_circuits.tracing.trace import trace


@torch.no_grad()
def leads_and_log_probs(hf, ids, n, rivals):
    "For the last `n` tokens: the logit less the mean of its likeliest rivals, and the log-probability."
    logits, tokens = centred_logits(hf, ids)[-n - 1 : -1], torch.tensor(ids[-n:])[:, None]
    leads = logits.gather(1, tokens)[:, 0] - logits.scatter(1, tokens, -1e9).topk(rivals).values.mean(1)
    return leads, hf(torch.tensor([ids])).logits[0, -n - 1 : -1].log_softmax(-1).gather(1, tokens)[:, 0]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_credits_add_up_to_the_grounded_target(family, monkeypatch):
    monkeypatch.setattr(targets, "_RIVALS", 10)  # of a vocabulary of 96
    (hf, model), prompt = pair(family), answered(random_ids(LONG))
    bare = [i for i, region in zip(prompt.ids, prompt.regions, strict=True) if region != Region.PASSAGE]
    leads, with_passages = leads_and_log_probs(hf, prompt.ids, 6, 10)
    gain = (with_passages - leads_and_log_probs(hf, bare, 6, 10)[1]).clamp(min=0.05)
    assert gain.max() > 2 * gain.min()
    expected = float(leads @ gain / gain.mean())
    assert trace(model, prompt).credit.tokens.sum() == pytest.approx(expected, rel=1e-4)


def test_without_passages_every_token_weighs_the_same():
    (hf, model), prompt = pair("llama"), answered(random_ids(30))
    regions = tuple(Region.QUESTION if region == Region.PASSAGE else region for region in prompt.regions)
    prompt = replace(prompt, regions=regions, passage=(-1,) * 30, n_passages=0)
    expected = float(leads_and_log_probs(hf, prompt.ids, 6, 95)[0].sum())
    assert trace(model, prompt).credit.tokens.sum() == pytest.approx(expected, rel=1e-4)
