"""An endpoint, against a real server and a stand-in that misbehaves. Both are on loopback."""

import json
import math
import os
import pickle
import subprocess
import sys
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import rag_circuits as rc
from rag_circuits.checking.grades import Grade
from rag_circuits.confabulation.confidence import self_rating
from rag_circuits.core.errors import InputError, ModelError
from rag_circuits.core.example import Example
from rag_circuits.explainer import steps
from rag_circuits.models.chat import LocalChat, Query, Request, answer, ask
from rag_circuits.models.endpoint import Endpoint
from rag_circuits.models.judge import Judge

pytestmark = pytest.mark.usefixtures("empty_cache")
KEY, OTHER = "made-up-key-123", "made-up-for-this-server"


@pytest.fixture(autouse=True)
def no_openai_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OPENAI_")]:
        monkeypatch.delenv(name)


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
                    headers = {name.lower(): value for name, value in self.headers.items()}
                    seen.append(body | {"key": headers.get("authorization"), "headers": headers})
                    number = len(seen)
                if found := reply(body, number):
                    self.send_response(found[0])
                    self.send_header("Content-Type", "application/json")
                    self.send_header("Retry-After-Ms", "20")
                    for name, value in found[2:]:
                        self.send_header(name, value)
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
    with pytest.warns(UserWarning, match="rejects logprobs, so"):
        [found] = answer(chat, [Query("Where?")])
    assert found.text == "Leeds" and math.isnan(found.log_prob) and self_rating(chat, [found]) == [0.75]
    assert len(seen) == 4 and "max_completion_tokens" in seen[-1]


def test_a_reply_without_the_marker_is_asked_for_its_short_answer(serve):
    chat, _ = serve(lambda _, n: said("She was born in Leeds." if n == 1 else "Leeds"))
    [found] = answer(chat, [Query("Where?")])
    assert (found.sentence, found.text) == ("She was born in Leeds.", "Leeds")


def test_the_key_is_sent_and_never_stored_or_shown(serve, empty_cache):
    replies = [said("Leeds"), refused(400, f"too long for {KEY}"), said(f"Invalid key {KEY}")]
    chat, seen = serve(lambda _, n: [*replies, refused(401, f"bad {KEY}")][n - 1], concurrency=1, api_key=KEY)
    good, bad, echoed = ask(chat, requests(3))
    with pytest.raises(ModelError, match=r"refused the API key \(HTTP 401: bad \[key\]") as error:
        ask(chat, requests(2))
    assert seen[0]["key"] == f"Bearer {KEY}" and good.text == "Leeds" and "too long" in bad.problem
    stored = str([file.read_bytes() for file in empty_cache.rglob("*") if file.is_file()])
    shown = [bad, echoed, chat, chat.identity, error.getrepr(funcargs=True), error.value.__context__]
    assert "Leeds" in stored and KEY not in f"{stored}{[str(thing) for thing in shown]}"


@pytest.mark.parametrize(
    ("url", "options"),
    [
        (f"http://me:{KEY}@127.0.0.1/v1", {}),
        (f"http://127.0.0.1/v1?key={KEY}", {}),
        (f"http://127.0.0.1/v1#{KEY}", {}),
        (f"me:{KEY}@127.0.0.1/v1", {}),
        (f"http://127.0.0.1:{KEY}/v1", {}),
        ("http://127.0.0.1/v1", {"key_variable": KEY}),
        ("http://127.0.0.1/v1", {"api_key": f"{KEY}\nmore"}),
    ],
)
def test_a_misplaced_key_is_refused_without_being_quoted(url, options):
    with pytest.raises(InputError) as error:
        assert Endpoint("m", url, **options).has_key
    assert KEY not in str(error.value)


@pytest.mark.parametrize(
    ("url", "trusted"),
    [
        ("https://api.openai.com/v1", True),
        ("https://API.OpenAI.com:443/v1/", True),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com:8443/v1", False),
        ("https://api.openai.com.example/v1", False),
        ("https://proxy.example/api.openai.com/v1", False),
        ("https://proxy.example/team/v1/", True),
        ("https://proxy.example/team/v12", False),
        ("https://proxy.example/team/v1/../../other", False),
        ("https://proxy.example/team", False),
        ("http://proxy.example/team/v1", False),
    ],
)
def test_which_addresses_may_have_the_openai_key(monkeypatch, url, trusted):
    "`has_key` makes no request."
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_BASE_URL", "https://proxy.example/team/v1")
    assert Endpoint("m", url).has_key == Endpoint("m", url, "A_VARIABLE_THAT_IS_NOT_SET").has_key == trusted


def test_openai_settings_reach_only_the_address_that_they_are_for(serve, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", KEY)
    monkeypatch.setenv("MY_SERVER_KEY", f"{OTHER}\n")
    home, at_home = serve(lambda *_: said("Leeds"))
    monkeypatch.setenv("OPENAI_BASE_URL", home.base_url)
    ask(home, requests(1))
    assert (at_home[0]["key"], at_home[0]["headers"]["openai-project"]) == (f"Bearer {KEY}", KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Gateway: {KEY}\nAuthorization: Bearer {KEY}")
    for options, key in [
        ({}, "none"),
        ({"api_key": OTHER}, OTHER),
        ({"key_variable": "MY_SERVER_KEY"}, OTHER),
    ]:
        chat, seen = serve(lambda *_: said("Leeds"), **options)
        sent_to_a_worker = pickle.dumps(chat)
        ask(pickle.loads(sent_to_a_worker), requests(1))
        assert seen[0]["key"] == f"Bearer {key}" and KEY not in json.dumps(seen)
        assert (b"made-up" in sent_to_a_worker) == ("api_key" in options)


def test_a_redirect_is_reported_and_not_followed(serve):
    elsewhere, seen = serve(lambda *_: said("Leeds"))
    chat, _ = serve(lambda *_: (307, {}, ("Location", f"{elsewhere.base_url}/chat/completions")), api_key=KEY)
    with pytest.raises(ModelError, match=f"redirects to {elsewhere.base_url}"):
        ask(chat, requests(1))
    assert not seen


def echoes_the_request(name, body):
    return 422, {"detail": [{"input": body, "loc": ["body", name], "msg": "Extra inputs are not permitted"}]}


@pytest.mark.parametrize(
    ("option", "error"),
    [
        ("temperature", refused(400, "Unsupported value: 'temperature' does not support 0 with this model.")),
        ("temperature", (400, {"error": {"message": "Unsupported parameter", "param": "temperature"}})),
        ("temperature", echoes_the_request),
        ("seed", (400, [{"error": {"message": 'Invalid JSON payload received. Unknown name "seed"'}}])),
        ("seed", refused(500, "Unsupported param: seed")),
        ("top_logprobs", refused(400, "top_logprobs must be at most 3")),
        ("logprobs", refused(403, "Your API key is not allowed to request logprobs from this model")),
        ("logprobs", refused(403, "Log probabilities are not available")),
        ("logprobs", refused(403, "Not authorized")),
        ("logprobs", (200, {"error": {"code": 400, "message": "logprobs are not supported"}})),
    ],
)
def test_a_rejected_option_is_left_out_and_no_other(serve, option, error):
    def picky(body, _):
        return said("Leeds") if option not in body else error(option, body) if callable(error) else error

    chat, seen = serve(picky, concurrency=1)
    with pytest.warns(UserWarning, match=f"rejects {option}, so"):
        replies = ask(chat, [replace(request, choices=("1",)) for request in requests(3)])
    assert [reply.text for reply in replies] == ["Leeds"] * 3 and len(seen) == 4
    assert set(seen[0]) - set(seen[-1]) == {option} | ({"top_logprobs"} if option == "logprobs" else set())


def test_a_server_that_rejects_every_option_still_answers(serve):
    def bare(body, _):
        extra = set(body) - {"model", "messages"}
        return refused(400, f"unknown field {min(extra)}") if extra else said("Leeds")

    with pytest.warns(UserWarning, match="logprobs, max_completion_tokens, seed, temperature"):
        assert ask(serve(bare)[0], requests(1))[0].text == "Leeds"


def test_an_error_that_only_mentions_an_option_changes_no_later_request(serve):
    def reply(body, _):
        errors = {"Question 0?": "max_tokens exceeds the context length", "Question 1?": "no seed phrases"}
        error = errors.get(body["messages"][1]["content"])
        return refused(400, error) if error else said("Leeds")

    chat, seen = serve(reply, concurrency=1)
    problems = [reply.problem for reply in ask(chat, requests(3))]
    assert problems == ["HTTP 400: max_tokens exceeds the context length", "HTTP 400: no seed phrases", None]
    assert set(seen[-1]) == set(seen[0])


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        ((400, [{"error": {"message": "API key not valid."}}]), "needs an API key.*not valid.*in JUDGE_KEY"),
        (refused(400, "Missing Authorization header"), "needs an API key"),
        (refused(401, ""), "needs an API key"),
        (refused(403, "This region is not supported"), r"failed \(HTTP 403: This region"),
        (refused(400, "The model `m` does not exist"), r"failed \(HTTP 400: The model `m` does not exist"),
        (refused(404, "No such route"), "HTTP 404: No such route"),
        ((200, {"error": {"code": 402, "message": "Out of credit"}}), "Out of credit"),
    ],
)
def test_an_error_that_no_request_escapes_stops_the_run_with_its_cause(serve, error, cause):
    chat, seen = serve(lambda *_: error, concurrency=1, key_variable="JUDGE_KEY")
    with pytest.raises(ModelError, match=cause):
        ask(chat, requests(9))
    assert len(seen) <= 2


def test_a_reply_that_is_withheld_says_why(serve):
    [reply] = ask(serve(lambda *_: said(None, finish="content_filter"))[0], requests(1))
    assert "content filter" in reply.problem


def test_a_judge_that_fails_leaves_the_answer_unlabelled(serve):
    verdicts = {"a": "<think>No.</think>Yes.", "b": "No", "c": "Hard to say"}
    chat, _ = serve(lambda body, _: said(verdicts[json.loads(body["messages"][1]["content"])["candidate"]]))
    pairs = [(text, Example("q", "Where?", gold="Leeds")) for text in "abc"] + [("a", Example("r", "Why?"))]
    with pytest.warns(UserWarning, match="Hard to say"):
        assert Judge(chat)(pairs) == [True, False, None, None]


def test_a_teams_judge_decides_only_the_uncertain_grades(serve, tiny_chat, monkeypatch):
    chat, seen = serve(lambda *_: said("Yes"))
    grades = {"Leeds": Grade(True), "York": Grade(False), "A northern city": Grade(False, sure=False)}
    monkeypatch.setattr(steps, "grade_checked", lambda example, *_: grades[example.answer])
    log = [
        {"question": "Where?", "passages": ["It is in Leeds."], "gold": "Leeds", "answer": a} for a in grades
    ]
    found = rc.explain_log(
        tiny_chat, log, judge="m", judge_endpoint=chat.base_url, judge_rate=0, trace="none"
    )
    asked = [json.loads(body["messages"][1]["content"])["candidate"] for body in seen]
    assert [why.correct for why in found] == [True, False, True] and asked == ["A northern city"]


def test_a_judge_is_asked_about_an_answer_with_no_gold_and_its_failure_costs_no_verdict(serve, empty_cache):
    log = [
        {
            "question": "Wo ist es?",
            "passages": ["Es ist in Ulm."],
            "answer": "Es ist nicht dort, sondern weit weg.",
        }
    ]
    options = {"judge": "m", "judge_rate": 1, "trace": "none"}
    broken, _ = serve(lambda *_: (401, {"error": {"message": "The key is wrong."}}))
    [kept] = rc.explain_log("./absent", log, judge_endpoint=broken.base_url, **options)
    assert kept.verdict == "unchecked" and "The key is wrong" in kept.notes[0]
    working, _ = serve(lambda *_: said("Contradicted"))
    [decided] = rc.explain_log("./absent", log, judge_endpoint=working.base_url, **options)
    assert (decided.verdict, decided.outcome, decided.notes) == ("contradicted", "flagged", ())


def test_a_real_server_says_what_the_local_model_does(tiny_chat_folder, tiny_chat):
    "The server is `transformers serve`, in a thread: a new process would import torch again."
    from transformers.cli.serve import Serve

    folder, asked = str(tiny_chat_folder), [Request(request.messages, tokens=6) for request in requests(3)]
    real = Serve(folder, host="127.0.0.1", port=0, device="cpu", dtype="float32", non_blocking=True)
    try:
        deadline = time.monotonic() + 120
        while not real.server.started and time.monotonic() < deadline:
            time.sleep(0.02)
        port = real.server.servers[0].sockets[0].getsockname()[1]
        chat = Endpoint(folder, f"http://127.0.0.1:{port}/v1", max_tokens=6, concurrency=1)
        remote = ask(chat, asked)
    finally:
        real.kill_server()
    assert [reply.text for reply in remote] == [reply.text for reply in ask(LocalChat(tiny_chat), asked)]
    assert all(reply.text and reply.cut_off for reply in remote) and ask(chat, asked) == remote


def test_an_endpoint_and_the_hub_need_no_torch():
    code = (
        "import sys, rag_circuits.models.endpoint, rag_circuits.models.hub; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
