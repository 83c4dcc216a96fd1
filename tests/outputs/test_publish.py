"""Publishing through the real SDKs: to a stand-in server, and with `make test-phoenix` to a real Phoenix."""

import json
import os
import socket
import subprocess
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import httpx
import pytest
from known_answers import known

from rag_circuits.cli.main import main
from rag_circuits.core.errors import Failure
from rag_circuits.explainer.explained_log import Explanations

TRACE, OTHER = "4bf92f3577b34da6a3ce929d0e0e4736", "0af7651916cd43dd8448eb211c80319c"
COMMENT = "Wrong words: “60 days” (the passage has “30 days”)"


class StandIn(BaseHTTPRequestHandler):
    def do_POST(self):
        sent = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, self.headers["Authorization"], sent))
        body = json.dumps(self.server.reply).encode()
        self.server.headers = self.headers
        self.send_response(self.server.first.pop(0) if self.server.first else self.server.status)
        for header in [("Content-Length", len(body)), ("Location", "/elsewhere"), ("Retry-After", 7)]:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as own:
        own.requests, own.status, own.reply = [], 202, {"message": "Accepted", "data": []}
        own.first = []  # the statuses of the first replies
        own.url = f"http://127.0.0.1:{own.server_port}"
        Thread(target=own.serve_forever, args=[0.01], daemon=True).start()
        yield own
        own.shutdown()


@pytest.fixture
def publish(chat_tokenizer, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("PHOENIX_", "LANGFUSE_", "OTEL_"))]:
        if name != "PHOENIX_PYTHON":
            monkeypatch.delenv(name)
    monkeypatch.setenv("PHOENIX_DISCOVER_CONFIG", "false")
    monkeypatch.setenv("LANGFUSE_PUBLIC_KEY", "pk")
    monkeypatch.setenv("LANGFUSE_SECRET_KEY", "sk-1")
    first = known(chat_tokenizer, TRACE, "contradiction", risk=0.9)
    second = known(chat_tokenizer, "second", trace_id=TRACE, outside="too long")

    def run(tool, url=None, more=()):
        Explanations([first, second, *more]).save(tmp_path / "run")
        return main(["publish", str(tmp_path / "run"), "--to", tool, *(["--url", url] if url else [])])

    return run


def test_langfuse_gets_the_same_scores_each_time(publish, server, monkeypatch):
    assert publish("langfuse", server.url) == 0
    monkeypatch.setenv("LANGFUSE_HOST", server.url + "/")
    assert publish("langfuse") == 0 and server.requests[:2] == server.requests[2:]
    assert {own[:2] for own in server.requests} == {("/api/public/scores", "Basic cGs6c2stMQ==")}
    scores = {score["id"]: score for *_, sent in server.requests for score in sent}
    assert [own["value"] for own in scores.values()] == [
        "contradicted",
        "contradiction",
        0.9,
        "supported",
        "none",
    ]
    assert {own["traceId"] for own in scores.values()} == {TRACE}
    assert server.requests[0][2][0]["comment"] == COMMENT


def test_each_record_that_is_not_sent_is_named(publish, server, chat_tokenizer, capsys):
    assert publish("phoenix", server.url, [known(chat_tokenizer, "3"), Failure("empty", "4")]) == 1
    out, err = capsys.readouterr()
    assert "2 of 4" in out and "no trace id" in err and "not explained" in err and len(server.requests) == 2
    server.status, server.reply = 207, {"accepted": 1, "rejected": 1, "errors": [{"message": "too long"}]}
    assert publish("langfuse", server.url) == 1 and "rejected a score: too long" in capsys.readouterr().err


@pytest.mark.parametrize("tool", ["phoenix", "langfuse"])
@pytest.mark.parametrize(("status", "cause"), [(401, "your key"), (404, "the address"), (307, "the address")])
def test_a_refusal_or_a_redirect_stops_at_once(publish, server, capsys, tool, status, cause):
    server.status = status
    assert publish(tool, server.url) == 1 and len(server.requests) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("tool", ["phoenix", "langfuse"])
def test_there_is_no_default_address(publish, tool, monkeypatch, capsys):
    monkeypatch.delattr(httpx.Client, "send")
    assert publish(tool) == 2 and "--url" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("id", "metadata", "sent"),
    [
        ("ticket-101", {}, False),
        ("0af76519-16cd-43dd-8448-eb211c80319c", {}, False),
        ("0" * 32, {}, False),
        (OTHER, {"trace_id": "ticket-101"}, False),
        (f"0x{OTHER.upper()}", {}, True),
        (f"tr-{OTHER}", {}, True),
        ("CvdlGRbNQ92ESOshHIAxnA==", {}, True),
        ("ticket-101", {"traceId": f"0x{OTHER}"}, True),
        (f"{OTHER}#2", {"logged_id": OTHER}, True),
    ],
)
def test_only_a_real_trace_id_is_sent_and_as_plain_hex(publish, server, chat_tokenizer, id, metadata, sent):
    assert publish("langfuse", server.url, [known(chat_tokenizer, id, **metadata)]) == (0 if sent else 1)
    assert [scores[0]["traceId"] for *_, scores in server.requests[2:]] == ([OTHER] if sent else [])


def test_a_score_keeps_its_time(publish, server, chat_tokenizer, tmp_path, capsys):
    dated = known(chat_tokenizer, OTHER, trace_start="2026-03-02T09:00:01+00:00")
    assert publish("langfuse", server.url) == 0
    ledger = tmp_path / "run/published.json"
    assert list(json.loads(ledger.read_text())["times"]) == [TRACE]
    ledger.write_text(json.dumps({"version": 1, "times": {TRACE: "2026-01-01T00:00:00+00:00"}}))
    assert publish("langfuse", server.url, [dated]) == 0
    times = [{score["timestamp"] for score in scores} for *_, scores in server.requests[2:]]
    assert times == [{"2026-01-01T00:00:00Z"}, {"2026-01-01T00:00:00Z"}, {"2026-03-02T09:00:01Z"}]
    ledger.write_text("{")
    assert publish("langfuse", server.url) != 0 and "published.json is damaged" in capsys.readouterr().err


@pytest.mark.parametrize("tool", ["phoenix", "langfuse"])
def test_a_rate_limit_is_waited_out_or_ends_with_a_count(publish, server, tool, monkeypatch, capsys):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    server.first = [429]
    assert publish(tool, server.url) == 0 and waits == [7]
    server.first = [202]
    server.status = 429
    server.reply = {"detail": "Slow\ndown", "data": []}
    assert publish(tool, server.url) == 1
    message = capsys.readouterr().err
    assert "Sent 1 of 2" in message and "429 (“Slow down”)" in message


@pytest.mark.parametrize("tool", ["phoenix", "langfuse"])
def test_a_rejected_record_costs_only_itself(publish, server, chat_tokenizer, tool, capsys):
    server.first = [202, 400]
    assert publish(tool, server.url, [known(chat_tokenizer, OTHER)]) == 1
    assert "Sent 2 of 3" in capsys.readouterr().out


def test_an_old_langfuse_is_quoted_without_the_key(publish, server, capsys):
    server.status = 400
    server.reply = {"message": "Invalid request data for sk-1"}
    assert publish("langfuse", server.url) == 1
    message = capsys.readouterr().err
    assert "Invalid request data for [key]" in message and "4.59.0" in message


@pytest.mark.parametrize("tool", ["phoenix", "langfuse"])
@pytest.mark.parametrize("reply", ["<html>Sign in</html>", {"message": "Hello"}, None])
def test_another_servers_reply_is_no_success(publish, server, tool, reply, capsys):
    server.status = 200
    server.reply = reply
    assert publish(tool, server.url) == 1 and "check the address" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "path"), [("ENDPOINT", ""), ("COLLECTOR_ENDPOINT", "/v1/traces"), ("HOST", "")]
)
def test_phoenixs_own_variables_are_read(publish, server, monkeypatch, name, path):
    monkeypatch.setenv(f"PHOENIX_{name}", server.url + path)
    monkeypatch.setenv("PHOENIX_API_KEY", "key")
    monkeypatch.setenv("PHOENIX_CLIENT_HEADERS", "x-team=red")
    assert publish("phoenix") == 0 and server.headers["x-team"] == "red"
    assert server.requests[0][:2] == ("/v1/trace_annotations?sync=true", "Bearer key")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as own:
        return own.getsockname()[1]


def wait_for(fetch):
    for _ in range(240):
        with suppress(httpx.HTTPError):
            if fetch():
                return
        time.sleep(0.5)
    pytest.fail("Phoenix did not answer")


@pytest.fixture
def phoenix(tmp_path):
    if not (python := os.environ.get("PHOENIX_PYTHON")):
        pytest.skip("`make test-phoenix` runs this")
    own = {"HOST": "127.0.0.1", "PORT": free_port(), "GRPC_PORT": free_port(), "WORKING_DIR": tmp_path}
    own |= {"TELEMETRY_ENABLED": "false", "ALLOW_EXTERNAL_RESOURCES": "false"}
    env = os.environ | {f"PHOENIX_{name}": str(value) for name, value in own.items()}
    with (
        subprocess.Popen([python, "-m", "phoenix.server.main", "serve"], env=env) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{own['PORT']}") as http,
    ):
        try:
            wait_for(lambda: process.poll() or http.get("/v1/projects").is_success)
            assert process.poll() is None
            yield http
        finally:
            process.terminate()


def test_a_real_phoenix_holds_each_score_once(phoenix, publish, chat_tokenizer, capsys):
    times = {"start_time": "2026-01-01T00:00:00Z", "end_time": "2026-01-01T00:00:01Z"}
    span = {"name": "rag", "span_kind": "CHAIN", "status_code": "OK", **times}
    span["context"] = {"trace_id": TRACE, "span_id": "00f067aa0ba902b7"}
    phoenix.post("/v1/projects/default/spans", json={"data": [span]}).raise_for_status()
    wait_for(lambda: phoenix.get("/v1/projects/default/spans").json()["data"])
    assert publish("phoenix", url := str(phoenix.base_url)) == 0
    assert publish("phoenix", url, [known(chat_tokenizer, OTHER)]) == 1
    assert f"no trace {OTHER}" in capsys.readouterr().err
    stored = phoenix.get("/v1/projects/default/trace_annotations", params={"trace_ids": TRACE}).json()["data"]
    found = {(own["identifier"], own["name"]): own["result"] for own in stored}
    assert len(stored) == len(found) == 5 and found[TRACE, "rag_circuits.risk"]["score"] == 0.9
    assert found[TRACE, "rag_circuits.verdict"] == {
        "label": "contradicted",
        "score": None,
        "explanation": COMMENT,
    }
