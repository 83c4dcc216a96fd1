"""Prompts share their first parts, and no result depends on that."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import rag_circuits as rc
from rag_circuits.core.example import Example, Passage, Turn
from rag_circuits.core.prompt import Control, Region
from rag_circuits.models import forward
from rag_circuits.models.prompts import build_prompt
from rag_circuits.models.recording import Opening, opening_end, response_tape

SYSTEM = "Answer briefly, and only from the passages. " * 20
FIRST = Example("1", "Which river?", (Passage("The Dessel floods. " * 30),), "The Dessel.", system=SYSTEM)
SECOND = replace(
    FIRST, question="Which town?", passages=(Passage("Hesby is a port. " * 30),), answer="Hesby."
)


@pytest.fixture
def tokens_run(monkeypatch):
    sizes, real = [], forward._advance

    def counted(tapes, chunks, record):
        sizes.extend(map(len, chunks))
        return real(tapes, chunks, record)

    monkeypatch.setattr(forward, "_advance", counted)
    return sizes


def output(tape):
    return tape.stream(len(tape.network.blocks), tape.first)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("lender", ["near", "opening"])
def test_a_lent_opening_is_not_run_and_changes_no_number(tiny_chat, tokens_run, whole, lender):
    first, second = (build_prompt(tiny_chat.tokenizer, example) for example in (FIRST, SECOND))
    alone, opening = response_tape(tiny_chat, second, whole=whole), Opening()
    lenders = {"near": response_tape(tiny_chat, first, opening=opening, whole=whole), "opening": opening}
    tokens_run.clear()
    shared = response_tape(tiny_chat, second, whole=whole, **{lender: lenders[lender]})
    assert sum(tokens_run) == len(second) - opening_end(second) < len(second)
    assert output(shared).equal(output(alone))


def test_an_opening_is_run_again_where_it_differs(tiny_chat):
    plain, opening = build_prompt(tiny_chat.tokenizer, FIRST), Opening()
    reworded = build_prompt(tiny_chat.tokenizer, replace(FIRST, system=SYSTEM.replace("only", "never", 1)))
    controlled = [replace(plain, control=Control(placebo=seed)) for seed in (None, 0, 1)]
    for whole in (True, False):
        for prompt in (plain, reworded, plain, *controlled, plain):
            shared, alone = (
                response_tape(tiny_chat, prompt, None, own, whole=whole) for own in (opening, None)
            )
            # Attention under control takes another kernel, which rounds differently.
            torch.testing.assert_close(output(shared), output(alone), atol=1e-5, rtol=1e-4)


def test_conversations_share_their_system_message_and_a_short_one_is_no_part(tiny_chat):
    chat = replace(FIRST, history=(Turn("user", "Hello."), Turn("assistant", "Hello to you.")))
    prompt = build_prompt(tiny_chat.tokenizer, chat)
    assert opening_end(prompt) == prompt.positions(Region.HISTORY)[0]
    assert opening_end(build_prompt(tiny_chat.tokenizer, replace(FIRST, system="Answer."))) == 0


@pytest.mark.parametrize("fast", [False, True])
def test_an_explainer_runs_an_opening_once(tiny_chat, tokens_run, tmp_path, monkeypatch, fast):
    def explained(explainer, example, cache):
        monkeypatch.setenv("RAG_CIRCUITS_CACHE", str(tmp_path / cache))
        tokens_run.clear()
        why = explainer.explain(example.question, example.passages, answer=example.answer, system=SYSTEM)
        return why, sum(tokens_run)

    explained(explainer := rc.Explainer(tiny_chat, fast=fast), FIRST, "first")
    shared, fewer = explained(explainer, SECOND, "shared")
    alone, more = explained(rc.Explainer(tiny_chat, fast=fast), SECOND, "alone")
    assert more - fewer == opening_end(alone.credit.prompt) > 0
    np.testing.assert_array_equal(shared.credit.tokens, alone.credit.tokens)
    assert shared.risk == alone.risk
