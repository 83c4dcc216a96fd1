"""The experiments' steps: shared answers and traces, rows without text, and removal."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from rag_circuits.core.errors import InputError, ModelError, RagCircuitsError
from rag_circuits.core.example import Example, Passage
from rag_circuits.core.prompt import Region
from rag_circuits.explainer import cache
from rag_circuits.models.chat import Answer, LocalChat, Query, Reply
from rag_circuits.models.forward import record
from rag_circuits.models.judge import Judge
from rag_circuits.models.prompts import Style, build_prompt
from rag_circuits.report.agreement import metric_agreement, run_agreement, share_agreement
from rag_circuits.stats.bootstrap import Estimate
from rag_circuits.stats.contrast import AUROC_EFFECT
from rag_circuits.stats.contrast import verdict as decide
from rag_circuits.study.blame import blame_table, measure_blame
from rag_circuits.study.measure import Asker, measure
from rag_circuits.study.removal import removal_drops
from rag_circuits.study.results import describe_source, load_results, save_results
from rag_circuits.study.survey import trace_by_methods
from rag_circuits.tracing.method import Method
from rag_circuits.tracing.structure import SIX

BRIEF = Style(answer_tokens=3)
PASSAGES = (
    Passage("Hesby is on the Aul."),
    Passage("Tarnwick is on the Dessel.", "Towns"),
    Passage("Glass."),
)
EXAMPLES = [Example(str(n), "Which river? " * n, PASSAGES, gold="Dessel") for n in (1, 2, 3)]


@pytest.fixture
def calls(monkeypatch, tmp_path):
    "An empty cache, and counts of the answers and traces that are really made."
    monkeypatch.setenv("RAG_CIRCUITS_CACHE", str(tmp_path))
    counts, respond, trace = {"answers": 0, "traces": 0}, cache.respond, cache.trace

    def counted_respond(model, examples, *args, **options):
        counts["answers"] += len(examples)
        return respond(model, examples, *args, **options)

    def counted_trace(*args, **options):
        counts["traces"] += 1
        return trace(*args, **options)

    monkeypatch.setattr(cache, "respond", counted_respond)
    monkeypatch.setattr(cache, "trace", counted_trace)
    return counts


def test_experiments_share_answers_and_traces(tiny_chat, calls):
    first = trace_by_methods(tiny_chat, EXAMPLES[:2], BRIEF, [Method()])
    again = trace_by_methods(tiny_chat, EXAMPLES, BRIEF, [Method()])
    pd.testing.assert_frame_equal(first, again[:2])
    pruned = trace_by_methods(tiny_chat, EXAMPLES, BRIEF, [Method(max_edges=10)])
    blame = measure_blame(tiny_chat, EXAMPLES, BRIEF, Method())
    assert calls == {"answers": 3, "traces": 3}
    assert (pruned["edges"] < again["edges"]).all()
    assert list(blame["share"]) == list(again["shares"])


def test_a_changed_setting_reuses_nothing_that_it_affects(tiny_chat, calls):
    trace_by_methods(tiny_chat, EXAMPLES[:1], BRIEF, [Method()])
    trace_by_methods(tiny_chat, EXAMPLES[:1], BRIEF, [Method(view="token")])
    assert calls == {"answers": 1, "traces": 2}
    trace_by_methods(tiny_chat, [replace(EXAMPLES[0], passages=PASSAGES[::-1])], BRIEF, [Method()])
    trace_by_methods(tiny_chat, EXAMPLES[:1], replace(BRIEF, question_first=True), [Method()])
    trace_by_methods(replace(tiny_chat, revision="other"), EXAMPLES[:1], BRIEF, [Method()])
    assert calls == {"answers": 4, "traces": 5}


def test_rows_are_labelled_and_hold_no_text(tiny_chat, calls, tmp_path):
    logged = [replace(EXAMPLES[0], answer="the Dessel"), replace(EXAMPLES[1], answer="Aul"), EXAMPLES[2]]
    rows = trace_by_methods(tiny_chat, logged, BRIEF, [Method()])
    assert list(rows["cut_off"]) == [False, False, True]
    assert list(rows["correct"]) == [True, False, pd.NA]
    save_results(rows, str(tmp_path), "toy")
    loaded = load_results(str(tmp_path / "results"), "to*")
    assert not any(word in loaded.to_csv() + str(loaded.attrs) for word in ("Dessel", "river", "Aul"))
    said = pd.read_json(tmp_path / "answers" / "toy.jsonl", lines=True)
    assert said.loc[1, ["question", "gold", "response", "correct"]].tolist() == [
        EXAMPLES[1].question,
        "Dessel",
        "Aul",
        False,
    ]
    assert "a run of your own" in describe_source(loaded, "results")
    with pytest.raises(InputError, match="no rows named other"):
        load_results(str(tmp_path / "results"), "other")


def test_one_failure_is_named_and_loses_no_other_row(tiny_chat, calls):
    long = Example("long", "Why? " * 1000)
    with pytest.warns(UserWarning, match="1 of 2 questions failed.*window"):
        rows = trace_by_methods(tiny_chat, [long, EXAMPLES[0]], BRIEF, [Method()])
    assert list(rows["id"]) == ["1"]
    assert list(rows.attrs["provenance"]["failed"]) == ["long"]
    with pytest.raises(RagCircuitsError, match="1 of 1"):
        trace_by_methods(tiny_chat, [long], BRIEF, [Method()])


@pytest.mark.parametrize("reuse", [False, True])
@pytest.mark.parametrize("passages", [PASSAGES, PASSAGES[:1]])
def test_removal_equals_running_each_prompt_afresh(tiny_chat, reuse, passages):
    def log_prob(kept):
        prompt = build_prompt(tiny_chat.tokenizer, replace(example, passages=kept))
        logits = tiny_chat.hf(torch.tensor([prompt.ids])).logits[0].detach().log_softmax(-1)
        return sum(float(logits[t - 1, prompt.ids[t]]) for t in prompt.positions(Region.ANSWER))

    example = replace(EXAMPLES[0], passages=passages, answer="the Dessel")
    prompt = build_prompt(tiny_chat.tokenizer, example)
    tape = record(tiny_chat.network, prompt.ids) if reuse else None
    expected = [log_prob(passages) - log_prob(passages[:j] + passages[j + 1 :]) for j in range(len(passages))]
    assert removal_drops(tiny_chat, example, prompt, Style(), tape=tape) == pytest.approx(expected, abs=1e-3)
    assert tape is None or tuple(tape.ids) == prompt.ids


def test_raw_attention_equals_the_bridges(tiny_chat, calls):
    example = replace(EXAMPLES[0], answer="the Dessel")
    prompt, [row] = (
        build_prompt(tiny_chat.tokenizer, example),
        measure_blame(tiny_chat, [example], BRIEF, Method()).itertuples(),
    )
    _, seen = tiny_chat.bridge.run_with_cache(torch.tensor([prompt.ids]))
    paid = sum(seen[f"blocks.{n}.attn.hook_pattern"][0].sum(0) for n in range(2))[
        np.array(prompt.final) - 1
    ].sum(0)
    assert row.attention == pytest.approx(
        [float(paid[prompt.positions(Region.PASSAGE, j)].sum()) for j in range(3)], rel=1e-4
    )
    assert row.overlap == [1, 2, 0]


def test_the_blame_table_splits_ties():
    rows = pd.DataFrame({"prompt": "short", "group": range(40), "drop": [[0, 2, 1], [2, 0, 1]] * 20})
    rows = rows.assign(share=[[0, 1, 0]] * 40, overlap=[[1, 1, 0], [1, 1, 1]] * 20, attention=rows["drop"])
    right = blame_table(rows).set_index("score")["right"]
    assert (right["share"].value, right["overlap"].value) == pytest.approx((1 / 2, 5 / 12))


def test_agreement_is_high_for_a_noisy_copy_and_not_for_a_stranger():
    def rows(rng):
        names = ["dag_l", "avg_deg", "density", "t_disc", "t_branch", "max_pr"]
        frame = pd.DataFrame(rng.random((80, 6)), columns=names)
        return frame.assign(dataset="d", id=range(80), group=range(80), shares=list(rng.random((80, 4))))

    first, stranger = rows(np.random.default_rng(0)), rows(np.random.default_rng(1))
    near = first.assign(
        shares=first["shares"] + stranger["shares"] / 10, max_pr=first["max_pr"] + stranger["max_pr"] / 10
    )
    pairs = {"near": (first, near[::-1]), "stranger": (first, stranger)}
    alike, unlike = share_agreement(pairs)["same top passage"]
    assert alike.low > 0.75 and unlike.low < 0.25 < unlike.high
    found = metric_agreement(pairs).set_index("metric").loc["MaxPR"]
    assert found["near"].low > 0.95 and found["stranger"].low < 0 < found["stranger"].high


def test_two_runs_are_measured_only_where_their_responses_match():
    names = [*(metric.name for metric in SIX), "passage_share", "question_share", "log_prob"]
    stored = pd.DataFrame(dict.fromkeys(names, (0.0, 2, 0, 2, 1)))  # a standard deviation of 1
    stored = stored.assign(dataset="d", id=range(5), group=range(5), answer_hash=list("abcde"))
    stored["correct"] = pd.array([True, None, False, True, True], "boolean")
    again = stored[:4].assign(answer_hash=list("abcx"), max_pr=[0.1, 2.2, 0.6, 99])
    again.loc[3, "correct"] = False
    counts, table = run_agreement(again[::-1], stored)
    assert counts == {"questions": 4, "same_answers": 3, "same_verdicts": 3}
    assert [*table.loc["max_pr", ["median", "largest"]]] == pytest.approx([0.2, 0.6])
    assert table.drop("max_pr")["largest"].max() == 0


@pytest.mark.parametrize(
    ("low", "high", "direction", "p", "smaller", "verdict"),
    [
        (0.7, 0.9, 1, 0.001, 19, "not testable"),
        (0.6, 0.8, 1, 0.01, 20, "holds"),
        (0.2, 0.4, -1, 0.01, 20, "holds"),
        (0.2, 0.4, 1, 0.01, 20, "reversed"),
        (0.45, 0.55, 1, 0.9, 20, "smaller than claimed"),
        (0.45, 0.60, -1, 0.9, 20, "smaller than claimed"),
        (0.51, 0.67, 1, 0.2, 20, "inconclusive (needs N = 750)"),
    ],
)
def test_verdicts(low, high, direction, p, smaller, verdict):
    estimate = Estimate((low + high) / 2, low, high, 200)
    claim = {"null": 0.5, "effect": AUROC_EFFECT, "direction": direction}
    assert decide(estimate, **claim, corrected_p=p, smaller_class=smaller).startswith(verdict)


def test_a_model_judge_labels_the_rows_and_is_on_record(tiny_chat):
    class Agreeing:
        identity = property(lambda _: {"model": "agreeing"})

        def complete(self, requests):
            return enumerate(Reply(text) for text in ["Yes", "No", "Hmm"])

    logged = [replace(example, answer="Aul") for example in EXAMPLES]
    with pytest.warns(UserWarning, match="1 of 3"):
        rows = measure("judged", lambda *_: [{}], tiny_chat, logged, BRIEF, {}, judge=Judge(Agreeing()))
    assert (
        rows["correct"].tolist() == [True, False, pd.NA] and rows.attrs["provenance"]["judge"] == "agreeing"
    )


class Grader:
    "A judge model that says Yes, except to the candidates in `failing`."

    def __init__(self):
        self.identity, self.failing = {"model": "grader"}, set()

    def complete(self, requests):
        for number, request in enumerate(requests):
            fails = any(answer in request.messages[-1][1] for answer in self.failing)
            yield number, Reply(problem="no such model") if fails else Reply("Yes")


def graded_by_measure(model, examples, judge):
    return measure("judged", lambda *_: [{}], model, examples, BRIEF, {}, judge=judge)


def graded_by_asker(model, examples, judge):
    asker = Asker(LocalChat(model), judge)
    answers = [Answer(Query(example.question), "", example.answer) for example in examples]
    return asker.run("judged", examples, lambda batch: asker.rows(batch, answers))


@pytest.mark.parametrize("graded", [graded_by_measure, graded_by_asker])
def test_a_failing_judge_stops_the_run_and_its_grades_are_asked_for_again(tiny_chat, empty_cache, graded):
    answers, grader = ["Aul", "Ebb", "Ilm"], Grader()
    logged = [replace(example, answer=answer) for example, answer in zip(EXAMPLES, answers, strict=True)]
    grader.failing = set(answers)
    with pytest.raises(ModelError, match="no such model"):
        graded(tiny_chat, logged, Judge(grader))

    grader.failing = {"Ebb"}
    with pytest.warns(UserWarning):
        rows = graded(tiny_chat, logged, Judge(grader))
    assert rows["correct"].tolist() == [True, pd.NA, True]
    save_results(rows, empty_cache, "judged")
    assert "no verdict on 1 answers" in describe_source(load_results(empty_cache / "results", "judged"), "x")

    grader.failing = set()
    rows = graded(tiny_chat, logged, Judge(grader))
    assert rows["correct"].tolist() == [True] * 3 and "ungraded" not in rows.attrs["provenance"]
