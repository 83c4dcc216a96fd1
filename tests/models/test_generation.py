from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from tiny_models import FAMILIES, assert_close, dense, random_hf
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE

from rag_circuits.core.errors import InputError
from rag_circuits.core.example import Example, Passage
from rag_circuits.core.prompt import Prompt, Region
from rag_circuits.models.forward import feed, record_prompt
from rag_circuits.models.generation import generate, respond, token_texts
from rag_circuits.models.loading import load_model
from rag_circuits.models.prompts import MARKER, Style, build_prompt
from rag_circuits.tracing.method import Method
from rag_circuits.tracing.trace import trace

END = "<|im_end|>"
EXAMPLES = [
    Example(str(n), "Which river?", (Passage("Tarnwick is on the Dessel. " * n),), system="Be brief.")
    for n in (3, 0, 12, 1)
]
EVERY_EDGE = Method(view="token", max_edges=None)


def responses(model, style, examples=EXAMPLES, **options):
    prompts = [build_prompt(model.tokenizer, example, style) for example in examples]
    found = dict(generate(model, prompts, style, **options))
    return [found[number] for number in range(len(prompts))]


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_tokens_are_hugging_faces(family, chat_tokenizer):
    hf, style = random_hf(family, vocab_size=len(chat_tokenizer)), Style(answer_tokens=8)
    compared = 0
    for response in responses(load_model(hf, tokenizer=chat_tokenizer), style, EXAMPLES[:3], batch_size=2):
        start, ids = response.prompt.final[0], list(response.prompt.ids)
        asked = torch.tensor([ids[:start]])
        theirs = hf.generate(asked, attention_mask=torch.ones_like(asked), max_new_tokens=8, do_sample=False)
        assert theirs[0, : len(ids)].tolist() == ids
        compared += len(ids) - start
    assert compared > 16


@pytest.mark.parametrize("prompt", ["short", "reasoning"])
def test_an_example_answers_and_traces_the_same_alone_in_a_batch_and_afresh(tiny_chat, prompt):
    style = Style(prompt=prompt, reasoning_tokens=7, answer_tokens=5)
    together = responses(tiny_chat, style, for_tracing=True, batch_size=3)
    for example, response in zip(EXAMPLES, together, strict=True):
        [alone] = responses(tiny_chat, style, [example], for_tracing=True)
        assert alone.prompt == response.prompt
        assert response.tape.ids == list(response.prompt.ids)
        afresh = trace(tiny_chat, response.prompt, EVERY_EDGE)
        for reused in (alone, response, response):  # tracing must not spoil a tape
            found = trace(tiny_chat, reused, EVERY_EDGE)
            assert_close(found.credit.tokens, afresh.credit.tokens)
            assert_close(dense(found.unpruned), dense(afresh.unpruned))


@pytest.mark.parametrize("keep", ["all", "inputs"])
@pytest.mark.parametrize(
    "settings", [{"target": "answer", "pass_back": True}, {"graph": "direct", "nodes": 999}]
)
def test_a_reused_tape_serves_other_methods(tiny_chat, monkeypatch, keep, settings):
    monkeypatch.setattr("rag_circuits.models.generation.what_to_keep", lambda *_: keep)
    style, method = (
        Style(prompt="reasoning", reasoning_tokens=7, answer_tokens=5),
        replace(EVERY_EDGE, **settings),
    )
    [response] = responses(tiny_chat, style, EXAMPLES[:1], for_tracing=True)
    assert response.tape.keep == keep
    reused, afresh = (trace(tiny_chat, given, method) for given in (response, response.prompt))
    assert_close(reused.credit.tokens, afresh.credit.tokens)
    assert_close(dense(reused.unpruned), dense(afresh.unpruned))


def test_a_bad_example_loses_no_neighbour(tiny_chat):
    too_long = replace(EXAMPLES[0], passages=(Passage("river " * 1100),))
    examples = [
        too_long,
        EXAMPLES[0],
        replace(EXAMPLES[1], answer=""),
        replace(EXAMPLES[1], answer="Aul"),
        too_long,
    ]
    style = Style(answer_tokens=3)
    found = dict(respond(tiny_chat, examples, style))
    assert [isinstance(found[number], InputError) for number in range(5)] == [True, False, True, False, True]
    assert "window is 1,024" in str(found[0])
    assert found[1].prompt == responses(tiny_chat, style, EXAMPLES[:1])[0].prompt
    assert found[3].answer == "Aul"


@pytest.fixture
def scripted(chat_tokenizer):
    "Answer with a model whose next token depends on the last alone. Earlier scripts outrank later ones."

    @torch.no_grad()
    def answer(*scripts, example=EXAMPLES[0], **style):
        hf = random_hf(
            "qwen3",
            vocab_size=len(chat_tokenizer),
            num_hidden_layers=1,
            layer_types=None,
            tie_word_embeddings=False,
        )
        for parameter in hf.parameters():
            parameter.fill_(parameter.dim() == 1)
        hf.model.embed_tokens.weight[:, -1], hf.lm_head.weight[:, -1] = 0.1, 0.1
        states = {}
        for rank, script in enumerate(scripts):
            ids = [i for text in script for i in chat_tokenizer.encode(text)]
            for last, following in pairwise(ids):
                state = states.setdefault(last, len(states))
                hf.model.embed_tokens.weight[last, state] = 1
                hf.lm_head.weight[following, state] = 9 - rank
        model = load_model(hf, tokenizer=chat_tokenizer)
        [response] = responses(model, Style(**style), [example], for_tracing=True)
        assert chat_tokenizer.decode(response.prompt.ids) == response.prompt.text
        assert trace(model, response).credit.gap < 1e-4
        return response

    return answer  # the prompt ends in a line break, and the marker in a colon


@pytest.mark.parametrize("ending", [END, "\n"])
def test_a_short_answer_ends_with_its_turn_or_its_line(scripted, ending):
    response = scripted(["\n", "The river", ending])
    assert (response.text, response.answer) == ("The river", "The river")
    assert not response.cut_off
    assert not response.forced


@pytest.mark.parametrize("stalling", [["\n", END], ["\n", "\n"], ["\n", " ", END], ["\n", " ", " "]])
def test_a_final_answer_is_never_empty(scripted, stalling):
    response = scripted(stalling, ["\n", "river", END], [" ", "river"])
    assert (response.answer, response.cut_off) == ("river", False)


@pytest.mark.parametrize(("limit", "answer", "cut_off"), [(2, "one two", True), (3, "one two three", False)])
def test_only_an_unfinished_answer_is_cut_off(scripted, limit, answer, cut_off):
    response = scripted(["\n", "one two three", END], answer_tokens=limit)
    assert (response.answer, response.cut_off) == (answer, cut_off)


@pytest.mark.parametrize(("ending", "answer"), [('".', "north"), (')"', "north)"), (END, "north")])
def test_our_quotation_mark_ends_a_short_answer_and_no_other_does(scripted, ending, answer):
    response = scripted([' "', "north", ending], example=replace(EXAMPLES[0], system=None))
    assert (response.text, response.answer, response.cut_off) == (answer, answer, False)
    assert scripted(["\n", "north", '"', END]).answer == 'north"'


def test_prompts_read_their_shared_opening_once(tiny_chat, monkeypatch):
    read, style = [], Style(answer_tokens=1)
    monkeypatch.setattr("rag_circuits.models.sharing.feed", lambda t, ids: read.extend(ids) or feed(t, ids))
    examples = [replace(example, system=None) for example in EXAMPLES]
    together = responses(tiny_chat, style, examples, for_tracing=True)
    opening = together[0].prompt.positions(Region.PASSAGE)[0]
    assert len(read) <= sum(response.prompt.final[0] for response in together) - opening
    for example, response in zip(examples, together, strict=True):
        [alone] = responses(tiny_chat, style, [example], for_tracing=True)
        assert (trace(tiny_chat, alone).credit.tokens == trace(tiny_chat, response).credit.tokens).all()


def test_reasoning_that_writes_the_marker(scripted):
    response = scripted(["\n", f"It flows. {MARKER} north", END], prompt="reasoning")
    assert (response.text, response.answer, response.forced) == (f"It flows. {MARKER} north", "north", False)


@pytest.mark.parametrize(
    ("reasoning", "written"),
    [(["It flows", END], "It flows"), (["It", " flows", " flows"], "It flows flows flows"), ([END], "")],
)
def test_reasoning_that_stops_or_runs_on_gets_the_marker(scripted, reasoning, written):
    response = scripted(["\n", *reasoning], [":", " north", END], prompt="reasoning", reasoning_tokens=4)
    prompt = response.prompt
    assert (response.answer, response.forced, response.cut_off) == ("north", True, False)
    assert prompt.text.endswith(f"{written}\n{MARKER} north")
    assert "".join(prompt.pieces[t] for t in prompt.positions(Region.ANSWER)) == f"{written} north"


def test_a_character_of_several_tokens(scripted):
    response = scripted(["\n", "an 🦉 owl", END])
    assert response.answer == "an 🦉 owl"
    assert "" in response.prompt.pieces[response.prompt.final[0] :]


def test_a_tape_that_was_recorded_again_is_not_mistaken_for_its_parts(tiny_chat):
    style, example = Style(answer_tokens=2), replace(EXAMPLES[2], system=None)
    [first] = responses(tiny_chat, style, [example], for_tracing="cache")
    record_prompt(tiny_chat.network, first.prompt, first.tape)  # now one chunk, where there were three
    [alone], [later] = (
        responses(tiny_chat, style, [example], for_tracing=True, after=a) for a in (None, first)
    )
    assert torch.equal(later.tape.stream(2), alone.tape.stream(2))


def test_each_response_is_yielded_before_the_later_ones_are_read(tiny_chat, monkeypatch):
    tapes, style = set(), Style(answer_tokens=2)
    monkeypatch.setattr("rag_circuits.models.sharing.feed", lambda t, ids: tapes.add(t) or feed(t, ids))
    prompts = [build_prompt(tiny_chat.tokenizer, example, style) for example in EXAMPLES]
    assert [len(tapes) for _ in generate(tiny_chat, prompts, style, batch_size=1)] == [1, 2, 3, 4]


def test_the_work_of_finishing_an_answer_is_linear_in_its_length(tiny_chat, monkeypatch):
    decoded, copies, decode, extend = [], [], tiny_chat.tokenizer.decode, Prompt.extend
    monkeypatch.setattr(Prompt, "extend", lambda *args: copies.append(1) or extend(*args))
    monkeypatch.setattr(
        tiny_chat.tokenizer, "decode", lambda ids, **o: decoded.extend(ids) or decode(ids, **o)
    )
    [response] = responses(tiny_chat, Style(answer_tokens=200), EXAMPLES[:1], one_line=False)
    assert len(response.prompt.final) == 200 and len(decoded) < 200 * 10 and len(copies) == 1


def test_token_texts_keep_the_spaces_and_bytes_of_a_sentencepiece_vocabulary():
    names = ["▁an", "▁", "▁owl", *(f"<0x{byte:02X}>" for byte in "🦉".encode())]
    pieces = Tokenizer(BPE({name: i for i, name in enumerate(names)}, [], byte_fallback=True))
    pieces.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer, owl = SimpleNamespace(decode=lambda ids, **_: pieces.decode(ids)), ["", "", "", "🦉"]
    texts = token_texts(tokenizer, [0, 1, 3, 4, 5, 6, 3, 4, 5, 6, 1, 2, 2])
    assert texts == ["an", " ", *owl, *owl, " ", " owl", " owl"]
