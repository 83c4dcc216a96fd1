"""An endpoint against a stand-in on loopback that hangs, sends nonsense, cuts prompts or plays Azure."""

import json
import threading
from contextlib import suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from rag_circuits.core.errors import InputError, ModelError
from rag_circuits.core.example import Example
from rag_circuits.models.chat import Request, ask
from rag_circuits.models.endpoint import Endpoint
from rag_circuits.models.judge import judge_endpoint, open_judge

pytestmark = pytest.mark.usefixtures("empty_cache")
KEY = "made-up-key-123"


def asking(text):
    return [Request((("system", "Be brief."), ("user", text)))]


def saying(content, **more):
    return {"choices": [{"message": {"content": content}}], **more}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append(self)
        with suppress(ConnectionError):
            self.server.respond(self)

    def send(self, body, status=200, wait="0.01"):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After", wait)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    "A stand-in. A test sets its `respond`, which is given each request's handler."
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen = []
        server.over = threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.over.set()
        server.shutdown()


def hangs(handler):
    handler.server.over.wait()


def trickles(handler):
    handler.send(b"")
    while not handler.server.over.wait(0.05):
        handler.wfile.write(b" ")


def asks_for_a_long_wait(handler):
    handler.send({"error": "slow down"}, 429, wait="50")


@pytest.mark.parametrize("respond", [hangs, trickles, asks_for_a_long_wait])
def test_a_judge_is_waited_for_once(server, monkeypatch, respond):
    assert judge_endpoint("m", server.url).time_limit == 60
    monkeypatch.setattr("rag_circuits.models.judge.JUDGE_SECONDS", 2)
    server.respond = respond
    judge = open_judge("m", server.url)
    for answer in ("Leeds", "York", "Cork"):
        with pytest.raises(ModelError, match="timed out, with no usable reply in 2 seconds"):
            judge([(answer, Example("1", "Where?", gold="Leeds"))])
    assert len(server.seen) <= 1


def test_a_judge_that_has_given_up_still_has_its_cached_replies(server):
    judge = judge_endpoint("m", server.url)
    server.respond = lambda handler: handler.send(saying("Yes"))
    ask(judge, asking("First?"))
    server.respond = lambda handler: handler.send({"error": "down"}, 503)
    for question in ("Second?", "Third?"):
        with pytest.raises(ModelError, match="HTTP 503: down"):
            ask(judge, asking(question))
    assert len(server.seen) == 2 + judge.retries
    assert ask(judge, asking("First?"))[0].text == "Yes"


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"<html>\nSign in</html>",
        b'{"choices": [{"mess',
        b"\xff\xfe",
        b'{"choices": [{"message": {"content": "\\ud83e"}}]}',
        None,
        7,
        [],
        {},
        {"choices": 7},
        {"choices": {"message": "Yes"}},
        {"choices": [None]},
        {"choices": [{"message": "Yes"}]},
        saying(7),
        saying("Yes", usage="many"),
        {"choices": [{"message": {"content": "Yes"}, "logprobs": {"content": [{"token": None}]}}]},
    ],
    ids=repr,
)
def test_a_malformed_reply_is_one_line_and_the_next_request_is_sent(server, body):
    judge = judge_endpoint("m", server.url)
    server.respond = lambda handler: handler.send(body)
    with pytest.raises(ModelError, match=r"\A[^\n]*not a chat completion[^\n]*\Z"):
        ask(judge, asking("Where?"))
    server.respond = lambda handler: handler.send(saying("Yes"))
    assert ask(judge, asking("Where?"))[0].text == "Yes"


def test_content_in_blocks_and_a_null_probability_are_read(server):
    reply = saying([{"type": "thinking", "thinking": []}, {"type": "text", "text": "Yes"}])
    reply["choices"][0]["logprobs"] = {"content": [{"token": "Yes", "logprob": None}]}
    server.respond = lambda handler: handler.send(reply)
    assert [ask(Endpoint("m", server.url), asking("Where?"))[0].text for _ in range(2)] == ["Yes", "Yes"]


@pytest.mark.parametrize(
    ("words", "window", "cut"),
    [(100, 4096, False), (1000, 4096, False), (1024, 4096, False), (1100, 2048, True), (5000, 1500, True)],
)
def test_a_prompt_that_the_server_cut_is_not_answered(server, words, window, cut):
    def two_tokens_a_word(handler):
        tokens = 2 * len(handler.body["messages"][-1]["content"].split())
        handler.send(saying("Leeds", usage={"prompt_tokens": min(tokens, window)}))

    server.respond = two_tokens_a_word
    [reply] = ask(Endpoint("m", server.url), asking("ferry " * words))
    assert reply.text == ("" if cut else "Leeds")
    assert (f"cut the prompt to {window:,} tokens" in str(reply.problem)) == cut


@pytest.mark.parametrize(
    ("text", "usage", "cut"),
    [
        ("ferry " * 900, None, False),
        ("ferry " * 900, {"prompt_tokens": 0}, False),
        ("ferry " * 900, {"prompt_tokens": 9, "prompt_tokens_details": {"cached_tokens": 900}}, False),
        ("渡轮载九十辆车" * 900, {"prompt_tokens": 3500}, False),
        ("渡轮载九十辆车" * 900, {"prompt_tokens": 1300}, True),
    ],
    ids=range(5),
)
def test_other_counts_and_scripts(server, text, usage, cut):
    server.respond = lambda handler: handler.send(saying("Leeds", usage=usage))
    assert bool(ask(Endpoint("m", server.url), asking(text))[0].problem) == cut


@pytest.mark.parametrize(
    ("given", "base"),
    [
        ("/openai/deployments/d", "/openai/deployments/d"),
        ("/openai/deployments/d/chat/completions", "/openai/deployments/d"),
        ("/", "/openai/deployments/m"),
        ("/openai/v1/", "/openai/v1"),
    ],
)
def test_an_azure_address_gets_its_version_and_its_key_header(server, monkeypatch, given, base):
    monkeypatch.setenv("JUDGE_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-for-openai")
    server.respond = lambda handler: handler.send(saying("Yes"))
    judge = judge_endpoint("m", f"{server.url}{given}?api-version=2024-10-21")
    assert ask(judge, asking("Where?"))[0].text == "Yes"
    [request] = server.seen
    assert request.path == f"{base}/chat/completions?api-version=2024-10-21"
    assert (request.headers["api-key"], request.headers["Authorization"]) == (KEY, None)


def test_settings_that_cannot_work_are_refused(server):
    with pytest.raises(InputError, match="any query but api-version") as error:
        Endpoint("m", f"{server.url}?api-version=2024-10-21&api-key={KEY}")
    assert KEY not in str(error.value)
    with pytest.raises(InputError, match="time_limit"):
        replace(Endpoint("m", server.url), time_limit=0)
