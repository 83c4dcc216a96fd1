"""Runs that are killed, starved of disk, sharded or spread over Ray end as an unbroken serial run does."""

import errno
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pandas as pd
import psutil
import pytest

from rag_circuits.cli.main import main
from rag_circuits.datasets.questions import load_questions
from rag_circuits.models.chat import LocalChat, Query, Request, ask
from rag_circuits.models.prompts import Style
from rag_circuits.runs import executors
from rag_circuits.runs.executors import Executor
from rag_circuits.study.measure import Asker, measure

N = 20


@pytest.fixture(scope="module")
def arguments(tmp_path_factory, tiny_chat_folder):
    log = tmp_path_factory.mktemp("log") / "log.jsonl"
    records = [
        {"question": f"Is it {n}?", "passages": [f"It is {n}.", "No."], "answer": "Yes"} for n in range(N)
    ]
    log.write_text("\n".join(map(json.dumps, records)))
    return ["explain", str(log), "--model", str(tiny_chat_folder), "--device", "cpu", "--dtype", "float32"]


def results(folder):
    lines = map(json.loads, Path(folder, "explanations.jsonl").read_text(encoding="utf-8").splitlines())
    return [(line["id"], line["answer"], [p["share"] for p in line["passages"]]) for line in lines]


@pytest.fixture(scope="module")
def unbroken(arguments, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    assert main([*arguments, "--out", str(out)]) == 0
    return [(id, answer, pytest.approx(shares, abs=1e-5)) for id, answer, shares in results(out)]


def finished(cache):
    return len(list(cache.glob("traces/*/*.record.*")))


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_two_runs_share_a_store_and_one_is_killed(arguments, unbroken, empty_cache, tmp_path):
    command = [Path(sys.executable).with_name("rag-circuits"), *arguments, "--out"]
    with (
        subprocess.Popen([*command, tmp_path / "a"]) as killed,
        subprocess.Popen([*command, tmp_path / "b"]) as other,
    ):
        wait_until(lambda: finished(empty_cache) >= 2)
        killed.kill()
    assert (killed.returncode, other.returncode) == (-9, 0) and not list((tmp_path / "a").glob("[!.]*"))
    assert main([*arguments, "--out", str(tmp_path / "a")]) == 0
    assert results(tmp_path / "a") == unbroken and results(tmp_path / "b") == unbroken


def test_a_full_disk_gets_one_line_and_loses_nothing(arguments, unbroken, empty_cache, tmp_path, capsys):
    write = Path.write_bytes

    def filling(path, data):
        if finished(empty_cache) < 17:
            return write(path, data)
        write(path, data[:10])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "write_bytes", filling)
        assert main([*arguments, "--out", str(tmp_path)]) == 1
    [message] = capsys.readouterr().err.splitlines()
    assert "No space" in message and finished(empty_cache) == 17 and not list(tmp_path.rglob("*.tmp"))
    assert main([*arguments, "--out", str(tmp_path)]) == 0 and results(tmp_path) == unbroken


def test_shards_split_the_log_and_fill_one_cache(arguments, unbroken, empty_cache, tmp_path):
    for i in (1, 2):
        assert main([*arguments, "--out", str(tmp_path), "--limit", "9", "--shard", f"{i}/2"]) == 0
        assert results(tmp_path) == unbroken[i - 1 : 9 : 2]
    assert finished(empty_cache) == 9


def test_a_dry_run_counts_and_estimates_and_writes_nothing(arguments, empty_cache, capsys):
    assert main([*arguments, "--dry-run"]) == 0 and not empty_cache.exists()
    printed = capsys.readouterr().out
    assert all(
        words in printed for words in (f"{N} of {N}", "Download: none", "GB for each", "Time:     about")
    )


def workers():
    return [p for p in psutil.Process().children(recursive=True) if p.name().startswith("ray::_Worker")]


def test_ray_survives_a_killed_worker_and_runs_the_experiments(
    arguments, unbroken, empty_cache, tmp_path, tiny_chat, monkeypatch
):
    def kill_one():
        wait_until(lambda: finished(empty_cache) >= 3)
        (victim := next(p for p in workers() if p.name().startswith("ray::_Worker.r"))).kill()
        killed.append(victim.pid)

    def experiments():
        examples, asker = load_questions("chains", split="dev", n=3, passages=6), Asker(LocalChat(tiny_chat))
        lengths = measure(
            "toy", lambda _, r: [{"n": len(r.text)}], tiny_chat, examples, Style(answer_tokens=3), {}
        )

        def replies(batch):
            requests = [Request(Query(example.question).messages, tokens=3) for example in batch]
            return pd.DataFrame({"text": [reply.text for reply in ask(asker.chat, requests)]})

        return lengths, asker.run("toy", examples, replies)

    killed = []
    try:
        (killer := threading.Thread(target=kill_one)).start()
        assert main([*arguments, "--out", str(tmp_path), "--executor", "ray", "--workers", "2"]) == 0
        killer.join()
        assert killed and results(tmp_path) == unbroken
        started = [
            " ".join(p.cmdline()) for p in psutil.Process().children(recursive=True) if p.status() != "zombie"
        ]
        assert not any("dashboard.py" in command for command in started)
        with monkeypatch.context() as patch:
            patch.setenv(*Executor("ray", 2).environment.popitem())
            spread = experiments()
    finally:
        sys.modules["ray"].shutdown()
        executors._pool.cache_clear()
    monkeypatch.setenv("RAG_CIRCUITS_CACHE", str(tmp_path / "serial"))
    for theirs, ours in zip(spread, experiments(), strict=True):
        pd.testing.assert_frame_equal(theirs, ours, atol=1e-4)
