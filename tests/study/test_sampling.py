import pytest
from fake_chat import WordEncoder

from rag_circuits.core.example import Example
from rag_circuits.models.prompts import Style
from rag_circuits.runs.executors import Executor
from rag_circuits.study import sampling
from rag_circuits.study.sampling import first_of_each_class, questions_in_context


def answered(grades):
    "A logged answer for each letter: `r` is right and `w` is wrong."
    answers = {"r": "Dessel", "w": "Aul"}
    return [
        Example(str(n), "Which river?", answer=answers[grade], gold="Dessel")
        for n, grade in enumerate(grades)
    ]


def kept(model, grades, per_class):
    return [int(example.id) for example in first_of_each_class(model, answered(grades), Style(), per_class)]


def test_the_first_of_each_class_are_kept(tiny_chat):
    assert kept(tiny_chat, "wwwwrwwrrw", 2) == [0, 1, 4, 7]


def test_a_class_that_stays_short_is_named(tiny_chat):
    with pytest.warns(UserWarning, match="5 questions gave 1 right and 4 wrong"):
        assert kept(tiny_chat, "wwwwr", 2) == [0, 1, 4]


def test_a_shard_keeps_the_order_that_the_shards_divide(tiny_chat, monkeypatch):
    for name, value in Executor(shard=2, shards=2).environment.items():
        monkeypatch.setenv(name, value)
    assert kept(tiny_chat, "wwwwwrwwww", 2) == list(range(6))


def test_a_retrieved_context_comes_from_every_questions_passages(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "Embedder", lambda name: WordEncoder())
    file = tmp_path / "towns.jsonl"
    file.write_text(
        '{"question": "Where is Hesby?", "passages": ["Tarnwick has mills."], "gold": "north"}\n'
        '{"question": "What has Tarnwick?", "passages": ["Hesby is north."], "gold": "mills"}'
    )
    options = {"split": "test", "context": "retrieved", "passages": 1, "seed": 0, "encoder": "words"}
    [example] = questions_in_context(str(file), 1, **options)
    assert [passage.text for passage in example.passages] == ["Hesby is north."]
