"A server's reply loses its thinking by the rule that logged answers do."

import pytest

from rag_circuits.models.chat import Request
from rag_circuits.models.completions import Completion, read_reply


@pytest.mark.parametrize(
    "thought",
    [[], ["<think>", "Cork?", "</think>"], ["Cork?", "</", "think>"], ["<thought>", " ", "</thought>"]],
)
def test_neither_text_nor_tokens_hold_the_thinking(thought):
    pieces = [*thought, "\n", "Leeds"]
    tokens = [{"token": piece, "logprob": -1} for piece in pieces]
    choice = {"message": {"content": "".join(pieces)}, "logprobs": {"content": tokens}}
    reply = read_reply(Completion.model_validate({"choices": [choice]}), Request((("user", "Where?"),)))
    assert reply.text == "Leeds"
    assert [piece for piece, _ in reply.tokens] == ["\n", "Leeds"]
