"""The command line, mostly in this process and on a tiny random model."""

import json
import logging
import os
import re
import signal
import subprocess
import sys
import warnings
from dataclasses import fields
from pathlib import Path

import nbformat
import networkx as nx
import pytest

import rag_circuits as rc
from rag_circuits.cli.arguments import make_parser
from rag_circuits.cli.main import main
from rag_circuits.core.errors import STOPPED
from rag_circuits.core.findings import CAUSES
from rag_circuits.core.graph_files import load_graph
from rag_circuits.explainer import cache
from rag_circuits.explainer.settings import Options

PLAIN = Path(__file__).parents[1] / "data/logs/plain.jsonl"
CASES = Path(__file__).parents[1] / "data/cases"
GOOD = {"question": "Which river?", "passages": ["It is on the Dessel."], "answer": "Dessel"}
MAIN = "import sys; from rag_circuits.cli.main import main; status = main()"
COMMAND = [sys.executable, "-c", f"{MAIN}; sys.exit(99 if 'torch' in sys.modules else status)"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAG_CIRCUITS_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def run(capsys):
    def run(*args):
        capsys.readouterr()
        status, printed = main([str(arg) for arg in args]), capsys.readouterr()
        return status, printed.out, printed.err.splitlines()

    return run


@pytest.fixture
def explain(run, tiny_chat_folder):
    model = ["--model", tiny_chat_folder, "--device", "cpu", "--dtype", "float32"]
    return lambda log, *args: run("explain", log, "--out", "out", *model, *args)


SERVER = """
import contextlib, io, json, os, sys
from rag_circuits.core.errors import STOPPED
from rag_circuits.cli.main import main
for line in sys.stdin:
    folder, args = json.loads(line)
    os.chdir(folder)
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        try:
            status = main(args.split())
        except SystemExit as stop:
            status = stop.code
    status = "torch was loaded" if "torch" in sys.modules else status
    print(json.dumps([status, out.getvalue(), err.getvalue().splitlines()]), flush=True)
"""


@pytest.fixture(scope="module")
def without_torch():
    "Runs commands in one other process, and gives no exit status once that has imported torch."

    def run(args):
        print(json.dumps([str(Path.cwd()), args]), file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SERVER], text=True, **pipes) as process:
        yield run


def write_log(*records):
    Path("log.jsonl").write_text("\n".join(r if isinstance(r, str) else json.dumps(r) for r in records))
    return "log.jsonl"


def read_lines():
    text = Path("out/explanations.jsonl").read_text(encoding="utf-8")
    return [json.loads(line, parse_constant=pytest.fail) for line in text.splitlines()]


def report():
    return Path("out/report.html").read_text(encoding="utf-8")


def test_explain_writes_what_the_library_finds(explain, tiny_chat, monkeypatch):
    status, out, err = explain(PLAIN)
    monkeypatch.setenv("RAG_CIRCUITS_CACHE", "another")
    assert (status, err) == (0, []) and "3 of 3" in out and str(Path("out/report.html")) in out
    for line, text in zip(read_lines(), PLAIN.read_text(encoding="utf-8").splitlines(), strict=True):
        why = rc.explain(tiny_chat, **json.loads(text))
        assert (line["version"], line["answer"], line["correct"]) == (1, why.answer, why.correct)
        assert [(p["text"], p["share"]) for p in line["passages"]] == [
            (p.text, p.share) for p in why.passages
        ]
        assert line["metrics"] == why.metrics and line["model"]["revision"] == tiny_chat.revision
        assert rc.Method(**line["method"]) == rc.Method()
    assert "&lt;" in report() and "<b>and</b>" not in report()


def test_bad_records_keep_their_places_and_lose_nothing_else(explain):
    passage = {"text": "a\u2028b", "source": "a.md", "rank": 3, "score": float("nan")}
    log = write_log(
        GOOD | {"id": "first", "team": "red", "passages": [passage]},
        '{"question": ',
        GOOD | {"passages": ["river " * 2000]},
        GOOD | {"answer": ""},
        {"question": "Who?", "passages": []},
    )
    status, out, err = explain(log)
    first, failed, long, blank, absent = lines = read_lines()
    assert status == 1 and "4 of 5" in out
    assert [line["id"] for line in lines] == ["first", "2", "3", "4", "5"]
    assert "JSON" in failed["error"] and failed["error"] in err[0] and "JSON" in report()
    assert (failed["answer"], failed["passages"], failed.keys()) == (None, [], first.keys())
    assert long["verdict"] and not long["traced"] and "window" in long["notes"][0]
    assert first["metadata"] == {"team": "red"}
    assert first["passages"][0].items() >= {"source": "a.md", "rank": 3, "metadata": {"score": None}}.items()
    assert [(line["cause"], line["outcome"]) for line in (blank, absent)] == [("no_answer", "flagged")] * 2


def test_undefined_metrics_are_null(explain, monkeypatch):
    monkeypatch.setattr("rag_circuits.core.pruning.heaviest", lambda *_: [0])
    assert explain(write_log(GOOD), "--view", "token")[0] == 0
    assert read_lines()[0]["metrics"]["t_disc"] is None


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_a_partial_report_and_goes_on_from_there(explain, monkeypatch, stop):
    trace, calls = cache.trace, []

    def interrupted_once(*args, **options):
        calls.append(1)
        if len(calls) == 3:
            signal.raise_signal(stop)
        return trace(*args, **options)

    monkeypatch.setattr(cache, "trace", interrupted_once)
    status, _, [message] = explain(PLAIN)
    assert status == 130 and "interrupted" in message and "This report is partial" in report()
    assert [line["error"] for line in read_lines()] == [None, None, STOPPED]
    assert explain(PLAIN)[0] == 0 and len(calls) == 4 and "is partial" not in report()
    first = read_lines(), report()
    assert explain(PLAIN)[0] == 0 and len(calls) == 4 and (read_lines(), report()) == first


def test_options_reach_the_trace(explain):
    options = ["--prompt", "reasoning", "--view", "token", "--target", "answer", "--pass-back", "--limit", 1]
    status, out, _ = explain(PLAIN, *options, "--graph", "direct")
    [line] = read_lines()
    assert status == 0 and "the first 1 of 3" in out and "the first 1 of 3" in report()
    assert rc.Method(**line["method"]) == rc.Method(
        graph="direct", view="token", target="answer", pass_back=True
    )
    assert line["prompt"] == "reasoning"


@pytest.mark.parametrize(
    ("suffix", "edges"),
    [
        ("graphml", lambda path: nx.read_graphml(path).edges),
        ("json", lambda path: json.loads(path.read_bytes())["links"]),
        ("safetensors", lambda path: load_graph(path).edges),
    ],
)
def test_any_id_exports_to_a_file_of_its_own(explain, suffix, edges):
    ids = ["../../up", "a/b", "A:b", "北辰", "x" * 500, "graph-metadata", "nul\0"]
    assert explain(write_log(*(GOOD | {"id": id} for id in ids)), "--export", suffix)[0] == 0
    files = [Path("out", line["graph_file"]) for line in read_lines()]
    assert [line["id"] for line in read_lines()] == ids and len({str(f).lower() for f in files}) == len(ids)
    assert all(file.parent == Path("out/graphs") and len(edges(file)) for file in files)


def test_a_graph_that_cannot_be_exported_is_still_explained(explain):
    Path("out/graphs").mkdir(parents=True)
    Path("out/graphs/graph-metadata.json").write_text("mine")
    status, _, [message] = explain(write_log(GOOD), "--export", "json")
    [line] = read_lines()
    assert (status, line["answer"], line["graph_file"]) == (1, "Dessel", None) and "export" in message


def files(folder="out"):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in Path(folder).rglob("*.*")}


@pytest.mark.parametrize("bad", [{"question": "Who?"}, {"question": "Who?", "passages": ["river " * 2000]}])
def test_a_run_that_explains_nothing_leaves_the_earlier_report(explain, bad):
    assert explain(write_log(bad))[0] == 1 and read_lines()[0]["error"]  # with none, it writes its own
    assert explain(write_log(GOOD), "--export", "json")[0] == 0
    before = files()
    status, out, err = explain(write_log(bad, bad), "--export", "graphml")
    assert status == 1 and "left as it was" in err[-1] and "Report:" not in out and files() == before


@pytest.mark.parametrize("earlier", ["graphml", "json", "safetensors"])
@pytest.mark.parametrize("later", [None, "json"])
def test_no_graph_of_an_earlier_log_stays(explain, earlier, later):
    explain(write_log(*(GOOD | {"id": id, "question": "Secret?"} for id in "ab")), "--export", earlier)
    mine = {"graphs/2024-notes.json": b"{}", "graphs/readme.txt": b"mine"}
    for name, content in mine.items():
        Path("out", name).write_bytes(content)
    assert explain(write_log(GOOD), *["--export", later] * bool(later))[0] == 0
    left = {name: content for name, content in files().items() if "graphs" in name}
    assert left.keys() - mine.keys() == (
        {"graphs/0001-1.json", "graphs/graph-metadata.json"} if later else set()
    )
    assert mine.items() <= left.items() and not any(b"Secret" in content for content in left.values())


def test_a_stopped_run_leaves_the_earlier_report_and_its_graphs(explain, monkeypatch):
    explain(write_log(GOOD), "--export", "json")
    before = files()
    monkeypatch.setattr("rag_circuits.explainer.batches._CHUNK", 1)
    monkeypatch.setattr(cache, "trace", lambda *_, **__: signal.raise_signal(signal.SIGINT))
    log = write_log(GOOD | {"id": "cached"}, GOOD | {"question": "New?"})
    assert explain(log, "--export", "json")[0] == 130
    assert "1 of 2 explained" in (partial := Path("out/report.partial.html")).read_text(encoding="utf-8")
    assert {name: own for name, own in files().items() if "partial" not in str(name)} == before
    assert explain(write_log(GOOD))[0] == 0 and not partial.exists()


def test_too_many_flagged_answers_fail_the_gate(explain):
    log, summary = write_log(GOOD | {"answer": "The Aul", "gold": "Dessel"}), Path("out/summary.md")
    assert explain(log, "--max-flagged", "50%")[0] == 3 and "1 of 1 answer" in summary.read_text("utf-8")
    assert explain(log, "--max-flagged", "1")[0] == 0 and "passed" in summary.read_text("utf-8")
    assert explain(log)[0] == 0 and not summary.exists()
    assert [explain(log, "--max-flagged", rate)[0] for rate in ("10", "nan", "few")] == [2] * 3


def test_the_scan_can_be_set(explain):
    assert explain(write_log(GOOD), "--export", "json", "--scan", "gemma-2-2b")[0] == 0
    assert json.loads(Path("out/graphs/0001-1.json").read_bytes())["metadata"]["scan"] == "gemma-2-2b"


def test_evidence_that_never_reached_the_prompt_has_its_own_cause_and_action(explain):
    status, out, _ = explain(CASES / "gold_cut_from_prompt.jsonl")
    [line] = read_lines()
    assert (status, line["cause"], line["passages"][1]["share"]) == (0, "evidence_dropped", 0)
    assert "Let the evidence reach the prompt" in out and "Most-blamed" not in report()


def test_a_prompt_with_no_passage_is_not_traced_whole(explain):
    assert explain(CASES / "prompt_label.jsonl")[0] == 0
    assert all(passage["share"] for line in read_lines() for passage in line["passages"])


def test_a_log_can_be_a_folder_or_standard_input(explain, monkeypatch):
    Path("logs").mkdir()
    for name in "ab":
        Path("logs", f"{name}.json").write_text(json.dumps(GOOD | {"id": name}))
    assert explain("logs")[0] == 0 and [line["id"] for line in read_lines()] == ["a", "b"]
    with Path("logs/b.json").open() as piped:
        monkeypatch.setattr(sys, "stdin", piped)
        assert explain("-")[0] == 0 and [line["id"] for line in read_lines()] == ["b"]
    assert "standard input" in report()


def test_other_libraries_are_quiet_and_our_warnings_are_one_line(explain, monkeypatch):
    from rag_circuits.explainer import tools

    load_model = tools.load_model

    def noisy(*args, **options):
        warnings.warn("an old option", stacklevel=1)
        logging.getLogger("library").error("retrying")
        return load_model(*args, **options)

    monkeypatch.setattr(tools, "load_model", noisy)
    explain(write_log(GOOD | {"question": "Which \ud83c?"}))
    next(Path("cache").glob("traces/*/*")).write_text("damaged")
    status, out, [message] = explain("log.jsonl")
    assert status == 0 and message.startswith("rag-circuits: warning: the cache entry")
    assert not any(noise in out for noise in ("old option", "retrying", "Loading weights"))


@pytest.mark.parametrize(
    ("args", "expected", "cause"),
    [
        (["--model", "./no/such/model"], 1, "no/such/model"),
        (["--device", "gpu"], 2, "device 'gpu'"),
        (["--transcoders", "./none"], 1, "no such folder"),
    ],
)
def test_a_model_that_cannot_be_loaded_gets_one_line(explain, args, expected, cause):
    status, _, [message] = explain(PLAIN, *args)
    assert status == expected and cause in message


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("", "required: COMMAND"),
        ("explain log.jsonl", "required: --out"),
        ("explain log.jsonl --out out --limit 0", "at least 1"),
        ("explain log.jsonl --out out --lim 1", "unrecognized"),
        ("explain log.jsonl --out out --graph big", "invalid choice: 'big'"),
        ("explain log.jsonl --out out --view unit", "needs graph='feature'"),
        ("explain log.jsonl --out out --recipe paper", "no transcoders"),
        ("explain missing.jsonl --out out", "missing.jsonl: no such file"),
        ("explain log.jsonl --out log.jsonl", "not a folder"),
        ("explain log.jsonl --out log.jsonl/out", "can't write to"),
        ("explain explanations.jsonl --out .", "the log itself"),
        ("train-transcoders --out out --dataset trivia", "unknown data set 'trivia'"),
        ("train-transcoders --out out --dataset chains --log log.jsonl", "not allowed with"),
        ("train-transcoders --out out --log log.jsonl", "two different questions"),
        ("train-transcoders --out log.jsonl", "not a folder"),
        ("explain log.jsonl --out out --export json --scan me/model", "scan"),
        ("explain log.jsonl --out out --scan model", "needs --export json"),
        ("explain . --out out", "inside the folder of logs"),
        ("explain log.jsonl --out out --shard 0/4", "I from 1 to N"),
        ("explain log.jsonl --out out --workers 2", "need --executor ray"),
        ("explain log.jsonl --out out --template log.jsonl", "no {question} placeholder"),
        ("check log.jsonl --columns query=q", "unknown field 'query'"),
        ("check missing.jsonl", "no such file"),
        ("reproduce --profile huge", "unknown profile 'huge'"),
        ("reproduce --settings missing.ini", "missing.ini"),
    ],
)
def test_a_wrong_call_gets_one_line_and_loads_no_torch(without_torch, args, cause):
    Path("explanations.jsonl").write_text(Path(write_log(GOOD)).read_text())
    status, _, [message] = without_torch(args)
    assert status == 2 and message.startswith("rag-circuits: error: ") and cause in message


def test_a_log_with_no_usable_record_loads_no_torch(without_torch):
    status, _, [message] = without_torch(f"explain {write_log({'question': 'Who?'})} --out out")
    assert status == 1 and "no 'passages' key" in message


@pytest.mark.parametrize("command", ["", "explain", "fit", "check", "reproduce", "train-transcoders"])
def test_help_loads_no_torch(without_torch, command):
    status, out, _ = without_torch(f"{command} -h")
    assert status == 0 and "usage: rag-circuits" in out


def test_every_setting_has_a_flag():
    args = vars(make_parser().parse_args(["explain", "log.jsonl"]))
    assert {field.name for field in fields(Options)} - args.keys() == {"method"}  # which --recipe gives


def test_help_offers_the_librarys_own_choices(capsys):
    from rag_circuits.models import loading, prompts
    from rag_circuits.tracing import method

    with pytest.raises(SystemExit):
        main(["explain", "--help"])
    shown = "".join(capsys.readouterr().out.split())
    choices = {name: method._CHOICES[name] for name in ("graph", "view", "target")}
    choices |= {"recipe": method._RECIPES, "prompt": prompts._SYSTEM, "dtype": loading.DTYPES}
    assert all(f"--{name}{{{','.join(values)}}}" in shown for name, values in choices.items())
    assert loading.DEFAULT_MODEL in shown


def test_check_prints_utf8_in_any_locale():
    env = os.environ | {"LC_ALL": "C", "PYTHONIOENCODING": "ascii", "PYTHONUTF8": "0"}
    printed = subprocess.check_output([*COMMAND, "check", PLAIN], env=env).decode()
    for line, text in zip(printed.splitlines(), PLAIN.read_text(encoding="utf-8").splitlines(), strict=True):
        logged = json.loads(text)
        logged["passages"] = [{"title": "", "text": text} for text in logged["passages"]]
        assert logged.items() <= json.loads(line).items()
    assert "北辰" in printed


def test_check_goes_on_past_a_malformed_line(run):
    status, out, [message] = run("check", write_log(GOOD, "{", GOOD))
    assert status == 1 and "line 2" in message
    assert [json.loads(line)["id"] for line in out.splitlines()] == ["1", "3"]


def test_check_is_quiet_when_its_reader_stops():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "check", write_log(*[GOOD] * 5000)], **pipes) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


@pytest.fixture
def train(run, tiny_chat_folder):
    model = ["--model", tiny_chat_folder, "--device", "cpu", "--dtype", "float32"]
    return lambda *args: run("train-transcoders", "--out", "set", *model, *args)


def test_trained_transcoders_serve_the_papers_recipe(train, explain, tiny_chat, monkeypatch):
    monkeypatch.setattr("rag_circuits.cli.train_transcoders._HELD_OUT", 2)
    status, out, _ = train("--dataset", "chains", "--tokens", 20_000)
    assert status == 0 and "held-out prompts (2," in out
    assert float(re.search(r"variance explained +(\S+)%", out)[1]) > 10
    status, out, err = explain(write_log(GOOD), "--recipe", "paper", "--transcoders", "set")
    [line] = read_lines()
    assert (status, err) == (0, []) and "of the variance" in out and "failed to reconstruct" in report()
    assert rc.Method(**line["method"]) == rc.Method.named("paper")
    why = rc.explain(tiny_chat, **GOOD, method=rc.Method(target="response"), transcoders="set")
    assert why.graph.info["basis"] == "transcoders" and why.graph.info["transcoders"] == line["transcoders"]
    assert why.passages[0].share == pytest.approx(line["passages"][0]["share"], abs=1e-4)


def test_training_says_when_explain_would_refuse_the_set(train, explain, monkeypatch):
    monkeypatch.setattr("rag_circuits.cli.train_transcoders._HELD_OUT", 1)
    status, out, (*_, message) = train("--dataset", "chains", "--recipe", "released", "--tokens", 200)
    assert status == 1 and "more tokens" in message and "variance explained" in out and "give that" not in out
    status, _, [message] = explain(write_log(GOOD), "--transcoders", "set")
    assert status == 1 and "do not reconstruct" in message


def test_training_on_a_log_holds_questions_out_and_names_bad_records(train, monkeypatch):
    from rag_circuits.transcoders import fit as transcoder_fit
    from rag_circuits.transcoders import training

    asked = {}

    def watch(module, name, at):
        real = getattr(module, name)

        def watched(*args, **options):
            prompts = list(args[at])
            asked[name] = {re.search(r"Is it \d+", prompt.text)[0] for prompt in prompts}
            return real(*args[:at], prompts, *args[at + 1 :], **options)

        monkeypatch.setattr(module, name, watched)

    watch(training, "train_transcoders", 1)
    watch(transcoder_fit, "evaluate_transcoders", 2)
    good = [GOOD | {"question": f"Is it {n % 9}?"} for n in range(18)]
    log = write_log(*good, "{", GOOD | {"passages": ["river " * 2000]})
    status, out, (malformed, long) = train("--log", log, "--tokens", 200)
    assert status == 1 and "line 19" in malformed and "window" in long and "variance explained" in out
    seen, held = asked.values()
    assert (len(seen), len(held), seen & held) == (7, 2, set())
    status, _, [message] = train("--log", write_log(*good))
    assert status == 2 and "fewer tokens" in message


@pytest.fixture
def toy_study(tmp_path, monkeypatch):
    "Two experiments that write down their setting, in place of the bundled ones."
    cells = [
        nbformat.v4.new_code_cell("out = ''\nseed = 0", metadata={"tags": ["parameters"]}),
        nbformat.v4.new_code_cell("print(seed, file=open(out + '/seeds', 'a'), flush=True)"),
    ]
    (tmp_path / "nbs/experiments").mkdir(parents=True)
    for name in ("one", "two"):
        nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / f"nbs/experiments/{name}.ipynb")
    (tmp_path / "settings.ini").write_text("[quick]")
    monkeypatch.setattr("rag_circuits.study.profiles.bundled", tmp_path.joinpath)


def test_reproduce_runs_what_was_asked(run, toy_study):
    status, out, err = run("reproduce", "--only", "two", "-p", "seed", "-7", "--out", "run")
    assert (status, err, Path("run/seeds").read_text()) == (0, [], "-7\n") and "experiments/two" in out


def test_reproduce_refuses_an_unknown_parameter(run, toy_study):
    status, _, [message] = run("reproduce", "-p", "sead", "7")
    assert status == 2 and "unknown parameter 'sead'" in message


def labelled(n):
    for i in range(n):
        record = {"question": f"Which river is town {i} on?", "passages": [f"Town {i} is on the Dessel."]}
        yield record | {"answer": "The Dessel", "bad": False}
        yield record | {"answer": "The Thames", "bad": True}


def test_lines_have_a_cause_a_risk_and_the_checks_asked_for(explain):
    log = write_log(GOOD | {"answer": "Dessel [3]", "v": 1}, GOOD | {"passages": [], "v": 2}, "{")
    status, out, _ = explain(log, "--verify", "--repairs", "drop", "--group-by", "v")
    cited, empty, bad = lines = read_lines()
    assert status == 1 and "Fix the empty retrievals" in out and len({tuple(line) for line in lines}) == 1
    assert "checked by removal: 1 " in out and "that a repair replaced" in out and "--corpus" not in out
    assert cited["cause"] in CAUSES and 0 <= cited["risk"] <= 1 and bad["cause"] is bad["risk"] is None
    assert cited["citations"][0]["status"] == "missing" and len(cited["verification"]["drops"]) == 1
    assert [attempt["method"] for attempt in cited["repair"]["attempts"]] == ["drop"]
    assert empty["cause"] == "nothing_retrieved" and empty["repair"]["method"] is None
    assert report().index("What to do") < report().index('id="panes"') and "uncalibrated" in report()


def test_a_failed_check_keeps_its_explanation(explain, monkeypatch):
    def broken(*_):
        raise MemoryError("no room")

    monkeypatch.setattr("rag_circuits.explainer.steps.verify", broken)
    status, _, [error] = explain(write_log(GOOD), "--verify")
    [line] = read_lines()
    assert status == 1 and "no room" in error and line["problems"] and line["passages"][0]["share"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--group-by", "tema"], "their other fields are 'team'"),
        (["--repairs", "escalate"], "needs a corpus"),
        (["--repairs", "dorp"], "dorp"),
        (["--corpus", "log.jsonl"], "add --repair"),
        (["--repair", "--corpus", "nowhere"], "nowhere"),
        (["--detector", "log.jsonl"], "not a detector"),
    ],
)
def test_bad_options_are_refused_before_a_model_is_loaded(explain, args, message):
    status, out, [error] = explain(write_log(GOOD | {"team": "red"}), *args)
    assert status == 2 and message in error and "Loading" not in out


def test_fit_changes_the_verdicts_and_says_whether_it_beat_the_shipped_checker(run, explain):
    "This team calls an answer wrong if it begins with `It`, although the passages support it."
    whole = {"answer": "It is on the Dessel."}
    records = [record | whole if record["bad"] else record for record in labelled(12)]
    log = write_log(*records, GOOD)
    status, out, err = run("fit", log, "--error-label", "bad", "--model", "./absent")
    assert (status, err) == (0, []) and "With no label, and left out: 1." in out
    assert "the shipped one: its lead in AUROC is" in out
    for options, verdicts in [([], [True, True]), (["--detector", "detector.safetensors"], [True, False])]:
        explain(log, "--limit", "2", "--trace", "none", *options)
        assert [line["verdict"] == "supported" for line in read_lines()] == verdicts


@pytest.mark.parametrize(
    ("args", "message"), [([], "no record has a label"), (["--label", "bad"], "too few labels: 3")]
)
def test_fit_refuses_too_few_labels_at_once(run, args, message):
    status, out, [error] = run("fit", write_log(*labelled(3)), *args)
    assert status == 2 and message in error and not out and not Path("detector.safetensors").exists()


def test_the_memory_estimate_counts_a_batch_of_answers_being_written(run):
    def gigabytes(record):
        log = write_log(*[record | {"passages": ["It is on the Dessel. " * 50]}] * 40)
        model = ["--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--device", "cpu", "--dtype", "float32"]
        return float(re.search(r"about (\S+) GB", run("explain", log, "--dry-run", *model)[1])[1])

    assert gigabytes({"question": GOOD["question"]}) - gigabytes(GOOD) == pytest.approx(2, abs=0.11)


def test_the_time_estimate_counts_a_shared_opening_only_where_it_is_run(run, monkeypatch):
    monkeypatch.setattr("rag_circuits.tracing.memory.seconds_per_token", lambda *_: 1)

    def tokens_run(words, records, *options):
        log = write_log(*(own | {"system": own.get("system", "") + " Answer" * words} for own in records))
        said = run("explain", log, "--dry-run", "--model", "HuggingFaceTB/SmolLM2-135M-Instruct", *options)
        minutes, seconds = re.search(r"about (\d+):(\d+) ", said[1]).groups()
        return 60 * int(minutes) + int(seconds)

    asked = {name: GOOD[name] for name in ("question", "passages")}
    for tokens, *given in [
        (100, [GOOD], "--fast"),
        (290, [GOOD]),  # a trace adds 1.3 passes, and its circuit 0.6 on average
        (390, [asked], "--verify"),
        (100, [asked, asked], "--fast"),  # the second copies the first's opening
        (200, [asked, asked | {"system": "Now"}], "--fast"),
    ]:
        assert tokens_run(101, *given) - tokens_run(1, *given) == tokens
    short, long = (tokens_run(1, [GOOD | {"answer": "Yes" + " yes" * n}], "--fast") for n in (1, 101))
    # An answer's token takes four passes, and 1.15 of the checker, which is 2.25 times the size.
    assert long - short == pytest.approx(100 * (4 + 1.15 * 2.25), abs=2)


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no huge pages here")
@pytest.mark.parametrize(
    ("argv", "given", "found"), [("None", None, "1"), ("None", "0", "0"), ("sys.argv[1:]", None, "None")]
)
def test_huge_pages_are_asked_for_only_in_our_own_process_and_by_default(argv, given, found):
    name = "THP_MEM_ALLOC_ENABLE"
    env = {key: value for key, value in (os.environ | {name: given}).items() if value is not None}
    script = (
        f"import os, sys; from rag_circuits.cli.main import main; main({argv}); print(os.getenv({name!r}))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, "check", PLAIN], env=env, text=True)
    assert printed.splitlines()[-1] == found
