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
from rag_circuits.explainer.outputs import Explanations

TRACE, OTHER = "4bf92f3577b34da6a3ce929d0e0e4736", "0af7651916cd43dd8448eb211c80319c"
COMMENT = "Wrong words: “60 days” (the passage has “30 days”)"


class StandIn(BaseHTTPRequestHandler):
    def do_POST(self):
        sent = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, self.headers["Authorization"], sent))
        body = json.dumps(self.server.reply).encode()
        self.send_response(self.server.status)
        for header in [("Content-Length", len(body)), ("Location", "/elsewhere")]:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as own:
        own.requests, own.status, own.reply = [], 202, {"message": "Accepted", "data": []}
        own.url = f"http://127.0.0.1:{own.server_port}"
        Thread(target=own.serve_forever, args=[0.01], daemon=True).start()
        yield own
        own.shutdown()


@pytest.fixture
def publish(chat_tokenizer, tmp_path, monkeypatch):
    for name in ("PHOENIX_COLLECTOR_ENDPOINT", "PHOENIX_API_KEY", "LANGFUSE_BASE_URL", "LANGFUSE_HOST"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("LANGFUSE_PUBLIC_KEY", "pk")
    monkeypatch.setenv("LANGFUSE_SECRET_KEY", "sk")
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
    assert {own[:2] for own in server.requests} == {("/api/public/scores", "Basic cGs6c2s=")}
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
    assert publish(tool) == 1 and "--url" in capsys.readouterr().err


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
