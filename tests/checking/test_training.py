"""Lessons, the training loop on a tiny random encoder, and fitting to a team's labels."""

from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from transformers import DebertaV2Config, DebertaV2ForSequenceClassification

from rag_circuits.checking import training
from rag_circuits.checking.adapters import ENGLISH_BASE, Base, shipped_adapter
from rag_circuits.checking.encoder import Encoder, WindowTokens, tokenized
from rag_circuits.checking.fitted import Labelled, fit_checker
from rag_circuits.checking.labels import Label
from rag_circuits.checking.lessons import lessons_of
from rag_circuits.checking.scores import Scores
from rag_circuits.checking.team_labels import with_label
from rag_circuits.core.errors import InputError
from rag_circuits.core.example import Example, Passage
from rag_circuits.core.resources import bundled
from rag_circuits.datasets.knowledge_bases import (
    AIMED_BATCHES,
    ENGLISH_BATCHES,
    OTHER_BATCHES,
    Question,
    answered,
    development_answers,
    load_questions,
)
from rag_circuits.models.hub import load_tokenizer

EXAMPLE = Example("1", "What do 3 passes cost?", (Passage("A pass costs £2. It lasts a day."),), "It floods.")
QUESTION = Question(
    EXAMPLE, "⟨Hi!⟩ Each is ⟦£2|£4⟧, so ⟦£6|£7⟧ in all. ⟪I can't say more⟫⟦|, but tea is free⟧.", ()
)


def test_every_question_is_read_and_no_knowledge_base_is_in_both_splits():
    batches = "".join([ENGLISH_BATCHES, *AIMED_BATCHES.values(), *OTHER_BATCHES])
    train = load_questions("train", batches)
    development = load_questions("development", batches)
    files = bundled("data/knowledge_bases").glob("*.txt")
    assert len(train) + len(development) == sum(file.read_text("utf-8").count("\n? ") for file in files)
    assert not {each.example.group for each in train} & {each.example.group for each in development}
    for question in train + development:
        example = answered(question, range(question.marks))
        assert not set("⟦⟧⟪⟫⟨⟩") & set(example.answer + answered(question).answer)
        assert all(example.answer[span["start"] : span["end"]].strip() for span in example.metadata["spans"])


def test_an_answer_beside_the_point_is_taught_as_supported_and_off_the_question():
    batch = AIMED_BATCHES["relevance"]
    questions = load_questions("development", batch)
    off = [example for example in development_answers(batch) if example.metadata.get("off_question")]
    assert len(off) == len(questions)
    for example in off:
        [lesson] = lessons_of(example, room=100)
        assert lesson.off_question
        assert not lesson.allowed[:, Label.UNSUPPORTED].any()


def test_each_word_gets_its_label():
    example = answered(QUESTION, [0, 1, 2])
    [lesson] = lessons_of(example, room=100)
    labels = {
        word: [label for label in Label if lesson.allowed[example.answer.index(word), label]]
        for word in ("Hi", "Each", "£4", "£7", "say", "tea")
    }
    assert labels == {
        "Hi": [Label.ASIDE],
        "Each": [Label.SUPPORTED],
        "£4": [Label.CONTRADICTED],
        "£7": [Label.CALCULATED],
        "say": [Label.DECLINING],
        "tea": [Label.UNSUPPORTED],
    }


@pytest.mark.parametrize("wrong", [False, True])
def test_an_answer_that_is_labelled_as_a_whole_teaches_its_riskiest_words(wrong):
    about = {"wrong": wrong, "spans": None if wrong else []}
    [lesson] = lessons_of(replace(EXAMPLE, metadata=about), room=100)
    tokens = WindowTokens([], slice(0, 2), [(0, 2), (2, 10)])
    outputs = torch.zeros(2, len(Label) + 1, requires_grad=True)
    training.loss_of(outputs, lesson, tokens).backward()
    assert bool(outputs.grad[:, Label.CONTRADICTED].sum() < -0.01) is wrong


@pytest.fixture(scope="module")
def tiny_base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny_base")
    tokenizer = load_tokenizer(ENGLISH_BASE.name, ENGLISH_BASE.revision)
    sizes = {"hidden_size": 16, "pooler_hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 4}
    positions = {"relative_attention": True, "position_buckets": 16, "pos_att_type": ["p2c", "c2p"]}
    config = DebertaV2Config(num_attention_heads=2, num_labels=3, share_att_key=True, **sizes, **positions)
    DebertaV2ForSequenceClassification(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Base(str(folder), None, 2)


def test_training_learns_resumes_and_survives_freezing(tiny_base, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "_ADAPTER_RATE", 0.02)
    monkeypatch.setattr(training, "_HEAD_RATE", 0.02)
    lessons = [lesson for wrong in ([], [0], [2]) for lesson in lessons_of(answered(QUESTION, wrong), 100)]

    def run(**options):
        torch.manual_seed(0)
        encoder = Encoder(tiny_base)
        return encoder, training.train(encoder, cycle(lessons), 20, **options)

    def stop(step, loss):
        if step == 8:
            raise KeyboardInterrupt

    encoder, losses = run()
    assert losses[-1] < losses[0] / 2
    with pytest.raises(KeyboardInterrupt):
        run(checkpoint=tmp_path / "run", report=stop)
    steps = []
    _, resumed = run(checkpoint=tmp_path / "run", report=lambda step, loss: steps.append(step))
    assert steps[0] == 6 and resumed == pytest.approx(losses, rel=1e-4)

    window = replace(lessons[0].window, question="Is [SEP] text?")
    tokens = tokenized(window, encoder.tokenizer)
    assert tokens.ids.count(encoder.tokenizer.sep_token_id) == 3
    [before] = encoder([tokens])
    encoder.freeze(torch.device("cpu"))
    torch.testing.assert_close(encoder([tokens])[0], before, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("effect", "low", "high"), [(1, 0.95, 1), (0, 0.3, 0.68)])
def test_fitting_finds_a_planted_effect_and_no_other(effect, low, high):
    draw = np.random.default_rng(0)
    answers = []
    for number in range(60):
        features = draw.normal(0, 0.1, (3, 256)).astype(np.float32)
        features[:, 0] += effect * (number % 2)
        scores = Scores(np.array([[0, 1], [1, 2], [2, 3]]), features, np.zeros((3, 7), np.float32))
        answers.append(Labelled(str(number), str(number // 2), bool(number % 2), [scores]))
    adapter, rows = fit_checker(answers, shipped_adapter())
    assert low < roc_auc_score(rows["wrong"], rows["fitted"]) <= high
    assert roc_auc_score(rows["wrong"], rows["shipped"]) == 0.5
    assert adapter.digest != shipped_adapter().digest


@pytest.mark.parametrize(
    ("fields", "named", "correct"),
    [
        ({"correct": "FALSE", "label": 1}, (), False),
        ({"label": 1.0}, (), True),
        ({"label": "Hallucinated"}, (), False),
        ({"correct": ""}, (), None),
        ({"review": {"ok": "no"}}, ("review.ok",), False),
    ],
)
def test_labels(fields, named, correct):
    assert with_label(replace(EXAMPLE, metadata=fields), *named).metadata["correct"] is correct


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"metadata": {"correct": 0.7}}, "must be true or false"),
        ({"metadata": {"spans": [[5, 500]]}}, "no part of the answer"),
        ({"metadata": {"correct": True}, "answer": None}, "no answer"),
    ],
)
def test_bad_labels(change, message):
    with pytest.raises(InputError, match=message):
        with_label(replace(EXAMPLE, **change))
