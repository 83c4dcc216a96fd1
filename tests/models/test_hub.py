"""A cached model asks the hub nothing, and a partly cached one is completed. The hub is a stand-in."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants
from tiny_models import random_hf
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from rag_circuits.models.hub import describe_model, download_bytes, unavailable
from rag_circuits.models.loading import load_model

NAME, COMMIT = "someone/tiny", "a" * 40


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    "A tiny model's files. It has two shards of weights, a chat template, and an end token of its own."
    folder, hf = tmp_path_factory.mktemp("repository"), random_hf("llama", num_hidden_layers=1)
    hf.generation_config.eos_token_id = [2, 7]
    hf.save_pretrained(folder, max_shard_size="30KB")
    words = Tokenizer(WordLevel({"<s>": 0, "river": 1}, unk_token="<s>"))
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template="{{ messages }}").save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def original(repository):
    return load_model(repository, device="cpu", dtype="float32")


@pytest.fixture
def snapshot(repository, tmp_path, monkeypatch):
    "The model's folder in a Hugging Face cache of its own."
    root = tmp_path / "models--someone--tiny"
    shutil.copytree(repository, root / "snapshots" / COMMIT)
    (root / "refs").mkdir()
    (root / "refs" / "main").write_text(COMMIT)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    return root / "snapshots" / COMMIT


@pytest.fixture
def hub(repository, monkeypatch):
    "Serves the repository, and gives the list of the requests that it got."
    asked, files = [], {file.name: file.read_bytes() for file in repository.iterdir()}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(f"{self.command} {self.path}")
            body = answer(self.path.partition("?")[0])
            self.send_response_only(404 if body is None else 200)
            headers = {"X-Error-Code": "EntryNotFound"} if body is None else {"ETag": digest(body)}
            for name, value in (
                headers | {"X-Repo-Commit": COMMIT, "Content-Length": len(body or b"")}
            ).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body if body and self.command == "GET" else b"")

        do_HEAD = do_GET

    def digest(body):
        return hashlib.sha1(body).hexdigest()

    def answer(path):
        listed = [{"type": "file", "path": n, "size": len(b), "oid": digest(b)} for n, b in files.items()]
        if "/resolve/" in path:
            return files.get(path.rpartition("/")[2])
        if "/tree/" in path:
            return json.dumps(listed).encode() if path.endswith((COMMIT, "main")) else None
        return json.dumps({"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}).encode()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # it remembers the address
        yield asked
        server.shutdown()


def assert_same(model, original):
    assert (model.revision, model.tokenizer_digest) == (original.revision, original.tokenizer_digest)


def test_a_cached_model_makes_no_request(hub, snapshot, original):
    model = load_model(NAME, device="cpu", dtype="float32")
    assert_same(model, original)
    assert model.name == load_model(model.hf).name == NAME
    assert describe_model(NAME)[0].num_hidden_layers == 1
    assert (download_bytes(NAME), unavailable(NAME), hub) == (0, None, [])


@pytest.mark.parametrize(
    "missing",
    [
        "config.json",
        "generation_config.json",
        "model*",
        "model-00002*",
        "tokenizer.json",
        "chat_template.jinja",
    ],
)
def test_a_partly_cached_model_is_completed_and_then_makes_no_request(hub, snapshot, original, missing):
    lost = list(snapshot.glob(missing))
    weights = sum(file.stat().st_size for file in lost if file.suffix == ".safetensors")
    for file in lost:
        file.unlink()
    assert lost and download_bytes(NAME) == weights
    assert_same(load_model(NAME, device="cpu", dtype="float32"), original)
    assert hub and all(file.exists() for file in lost)
    hub.clear()
    load_model(NAME, device="cpu", dtype="float32")
    assert not hub
