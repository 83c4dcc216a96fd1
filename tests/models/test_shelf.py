"""Decoding in one product, which a GPU does, against the loop over sequences."""

import pytest
import torch
from tiny_models import FAMILIES, assert_close, dense, random_hf

from rag_circuits.core.example import Example, Passage
from rag_circuits.core.prompt import Control
from rag_circuits.models import forward, generation
from rag_circuits.models.generation import generate
from rag_circuits.models.loading import load_model
from rag_circuits.models.prompts import Style, build_prompt
from rag_circuits.models.shelf import Shelf
from rag_circuits.tracing.method import Method
from rag_circuits.tracing.trace import trace

EXAMPLES = [
    Example(str(n), "Which river?", (Passage("Tarnwick is on the Dessel. " * n),)) for n in (3, 0, 9, 1, 5)
]
CONTROLS = {
    "none": None,
    "renormalised": Control(guidance=30, context=0.01, low=0.4),
    "rescaled": Control(guidance=30, context=0.01, low=0.4, renormalise=False),
}


@pytest.fixture
def shelve(monkeypatch):
    "Call it to decode on a shelf from then on. It returns a list that gets the size of each step there."
    sizes = []
    step = Shelf.step

    def counted(shelf, tapes, tokens):
        sizes.append(len(tapes))
        return step(shelf, tapes, tokens)

    def start():
        monkeypatch.setattr(generation, "_SHELVED_ON", ("cpu", "cuda"))
        monkeypatch.setattr(Shelf, "step", counted)
        return sizes

    monkeypatch.setattr(generation, "_SHELVED_ON", ())
    return start


def responses(model, style, examples=EXAMPLES, **options):
    prompts = [build_prompt(model.tokenizer, example, style) for example in examples]
    answered = dict(generate(model, prompts, style, **options))
    return [answered[number] for number in range(len(prompts))]


@pytest.mark.parametrize("control", CONTROLS)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_shelf_gives_the_loops_answers_and_caches(family, control, chat_tokenizer, shelve):
    model = load_model(random_hf(family, vocab_size=len(chat_tokenizer)), tokenizer=chat_tokenizer)
    style = Style(prompt="reasoning", reasoning_tokens=4, answer_tokens=3, control=CONTROLS[control])
    looped = responses(model, style, for_tracing=True, batch_size=3)
    sizes = shelve()
    shelved = responses(model, style, for_tracing=True, batch_size=3)

    assert max(sizes) == 3
    for ours, theirs in zip(shelved, looped, strict=True):
        assert ours.prompt == theirs.prompt
        assert_close(torch.stack(ours.tape.cache(-1)), torch.stack(theirs.tape.cache(-1)))


def test_a_tape_can_be_traced_after_another_has_had_its_slot(tiny_chat, shelve):
    shelve()
    method = Method(view="token", max_edges=None)
    for response in responses(tiny_chat, Style(answer_tokens=5), for_tracing=True, batch_size=2):
        reused = trace(tiny_chat, response, method)
        afresh = trace(tiny_chat, response.prompt, method)
        assert_close(dense(reused.unpruned), dense(afresh.unpruned))


def test_one_long_prompt_is_decoded_beside_the_shelf(tiny_chat, shelve):
    examples = [Example(str(n), f"Which river is {n}?", ()) for n in range(10)] + [EXAMPLES[2]]
    style = Style(prompt="reasoning", reasoning_tokens=4, answer_tokens=2)
    looped = responses(tiny_chat, style, examples)
    sizes = shelve()
    assert [each.prompt for each in responses(tiny_chat, style, examples)] == [each.prompt for each in looped]
    assert max(sizes) <= 10


def test_a_step_makes_as_many_calls_for_sixteen_sequences_as_for_two(tiny_chat):
    def calls(count):
        shelf = Shelf(tiny_chat.network, count, capacity=8)
        tapes = [forward.Tape(tiny_chat.network, 8) for _ in range(count)]
        for tape in tapes:
            forward.feed(tape, [1, 2, 3])
            shelf.put(tape)
        with torch.profiler.profile() as profile:
            shelf.step(tapes, [4] * count)
        return sum(event.cpu_parent is None for event in profile.events())

    assert calls(16) == calls(2)
