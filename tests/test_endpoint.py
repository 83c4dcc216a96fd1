"""An endpoint, against a real server and a stand-in that misbehaves. Both are on loopback."""

import json
import math
import os
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from rag_circuits.confabulation.confidence import self_rating
from rag_circuits.core.errors import InputError, ModelError
from rag_circuits.core.example import Example
from rag_circuits.models.chat import LocalChat, Query, Request, answer, ask
from rag_circuits.models.endpoint import Endpoint
from rag_circuits.models.grading import Judge

pytestmark = pytest.mark.usefixtures("empty_cache")


def said(text, tokens=None, finish="stop"):
    entries = tokens and {"content": [{"token": t, "logprob": p, "top_logprobs": []} for t, p in tokens]}
    message = {"role": "assistant", "content": text}
    return 200, {"choices": [{"index": 0, "message": message, "finish_reason": finish, "logprobs": entries}]}


def refused(status, message):
    return status, {"error": {"message": message}}


def requests(n):
    return [Request((("system", "Be brief."), ("user", f"Question {i}?"))) for i in range(n)]


@pytest.fixture
def serve():
    "Starts a stand-in whose `reply` takes a request's body and number. None drops the connection."
    servers = []

    def start(reply, **options):
        seen, lock = [], threading.Lock()

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                with lock:
                    seen.append(body | {"key": self.headers["Authorization"]})
                    number = len(seen)
                if found := reply(body, number):
                    self.send_response(found[0])
                    self.send_header("Content-Type", "application/json")
                    self.send_header("Retry-After-Ms", "20")
                    self.end_headers()
                    self.wfile.write(json.dumps(found[1]).encode())

            def log_message(self, *_):
                pass

        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return Endpoint("m", f"http://127.0.0.1:{server.server_port}/v1", **{"retries": 0} | options), seen

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def test_rate_limits_are_waited_out_and_replies_are_cached(serve):
    chat, seen = serve(lambda _, n: refused(429, "slow down") if n < 4 else said("Leeds"), retries=3)
    assert [ask(chat, requests(1))[0].text for _ in range(2)] == ["Leeds"] * 2 and len(seen) == 4


def test_requests_run_together_and_come_back_in_order(serve):
    barrier = threading.Barrier(4, timeout=20)

    def echo(body, _):
        barrier.wait()
        return said(body["messages"][1]["content"])

    chat, _ = serve(echo, concurrency=4)
    assert [reply.text for reply in ask(chat, requests(8))] == [f"Question {i}?" for i in range(8)]


def test_a_server_that_dies_loses_nothing_and_the_next_run_does_the_rest(serve):
    alive = {"until": 7}
    chat, seen = serve(
        lambda body, n: n <= alive["until"] and said(body["messages"][1]["content"]), concurrency=3
    )
    with pytest.raises(ModelError, match="finished replies are kept"):
        ask(chat, requests(20))
    alive["until"], first = math.inf, len(seen)
    assert [reply.text for reply in ask(chat, requests(20))] == [f"Question {i}?" for i in range(20)]
    assert first <= 10 and len(seen) - first == 13


def test_a_silent_server_times_out(serve):
    release = threading.Event()
    chat, _ = serve(lambda *_: release.wait(30) and None, timeout=0.2)
    with pytest.raises(ModelError, match="timed out"):
        ask(chat, requests(1))
    release.set()


@pytest.mark.parametrize(
    "empty", [said(""), said(None), said("<think>Leeds</think>"), (200, {"choices": []})]
)
def test_an_empty_reply_is_asked_again_and_never_cached(serve, empty):
    chat, seen = serve(lambda _, n: empty if n <= 4 else said("So.\nShort answer: Cork"))
    [first], [second] = (answer(chat, [Query("Where?")]) for _ in range(2))
    assert (first.problem, first.text, second.text, len(seen)) == ("the reply was empty", "", "Cork", 5)


def test_thinking_is_neither_graded_nor_scored(serve):
    tokens = [("<think>", -9), ("Short answer: Cork, perhaps", -9), ("</think>", -9)]
    tokens += [("It is Leeds.\n**Short answer:**", -5), (" Le", -0.2), ("eds", -0.4)]
    chat, _ = serve(lambda *_: said("".join(text for text, _ in tokens), tokens))
    [found] = answer(chat, [Query("Where?")])
    assert (found.sentence, found.text, found.log_prob) == ("It is Leeds.", "Leeds", pytest.approx(-0.3))
    chat, _ = serve(lambda *_: said("<think>Short answer: Cork", finish="length"))
    assert answer(chat, [Query("Where?")])[0].problem == "it ran out of tokens"


def test_missing_log_probabilities_stay_missing(serve):
    def picky(body, _):
        if "logprobs" in body or "max_tokens" in body:
            return refused(400, f"unsupported: {'logprobs' if 'logprobs' in body else 'max_tokens'}")
        return said(
            "[confidence: 4/5]" if "X/5" in body["messages"][-1]["content"] else "Short answer: Leeds"
        )

    chat, seen = serve(picky)
    [found] = answer(chat, [Query("Where?")])
    assert found.text == "Leeds" and math.isnan(found.log_prob) and self_rating(chat, [found]) == [0.75]
    assert len(seen) == 4 and "max_completion_tokens" in seen[-1]


def test_a_reply_without_the_marker_is_asked_for_its_short_answer(serve):
    chat, _ = serve(lambda _, n: said("She was born in Leeds." if n == 1 else "Leeds"))
    [found] = answer(chat, [Query("Where?")])
    assert (found.sentence, found.text) == ("She was born in Leeds.", "Leeds")


def test_the_key_is_sent_and_never_stored_or_shown(serve, monkeypatch, empty_cache):
    monkeypatch.setenv("OPENAI_API_KEY", key := "made-up-key-123")
    replies = {1: said("Leeds"), 2: refused(400, f"too long for {key}"), 3: refused(401, f"bad {key}")}
    chat, seen = serve(lambda _, n: replies[n], concurrency=1)
    good, bad = ask(chat, requests(2))
    with pytest.raises(ModelError, match="refused the key; set OPENAI_API_KEY") as error:
        ask(chat, requests(2))
    assert seen[0]["key"] == f"Bearer {key}" and good.text == "Leeds" and "too long" in bad.problem
    stored = "".join(file.read_text() for file in empty_cache.rglob("*.json"))
    assert "Leeds" in stored and key not in f"{stored}{bad}{error.value}{chat}{chat.identity}"
    with pytest.raises(InputError, match="put its key in"):
        Endpoint("m", f"http://me:{key}@127.0.0.1/v1")


def test_a_judge_that_fails_leaves_the_answer_unlabelled(serve):
    verdicts = {"a": "<think>No.</think>Yes.", "b": "No", "c": "Hard to say"}
    chat, _ = serve(lambda body, _: said(verdicts[json.loads(body["messages"][1]["content"])["candidate"]]))
    pairs = [(text, Example("q", "Where?", gold="Leeds")) for text in "abc"] + [("a", Example("r", "Why?"))]
    assert Judge(chat)(pairs) == [True, False, None, None]


def test_a_real_server_says_what_the_local_model_does(tiny_chat_folder, tiny_chat):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    where = ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu", "--dtype", "float32"]
    command = [Path(sys.executable).with_name("transformers"), "serve", str(tiny_chat_folder), *where]
    with subprocess.Popen(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}) as server:
        try:
            for _ in range(600):
                with socket.socket() as probe:
                    if server.poll() is not None or not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.5)
            chat = Endpoint(str(tiny_chat_folder), f"http://127.0.0.1:{port}/v1", max_tokens=6, concurrency=1)
            asked = [Request(request.messages, tokens=6) for request in requests(3)]
            remote = ask(chat, asked)
        finally:
            server.kill()
    assert [reply.text for reply in remote] == [reply.text for reply in ask(LocalChat(tiny_chat), asked)]
    assert all(reply.text and reply.cut_off for reply in remote) and ask(chat, asked) == remote
