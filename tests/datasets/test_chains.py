import json
from collections import Counter
from itertools import pairwise

import pytest

from rag_circuits.core.errors import InputError
from rag_circuits.core.text import normalise
from rag_circuits.datasets import chains as facts
from rag_circuits.datasets.chains import load_chains, make_chains
from rag_circuits.datasets.questions import take_split, with_context


@pytest.fixture(scope="module")
def chains():
    return load_chains()


def holds(text, name):
    return f" {normalise(name)} " in f" {normalise(text)} "


def test_the_set_is_balanced_and_labelled_synthetic(chains):
    cells = Counter((e.metadata["world"], e.metadata["n_hops"]) for e in chains)
    assert cells == {(world, hops): 100 for world in ("known", "invented") for hops in range(1, 7)}
    assert all(e.metadata["synthetic"] for e in chains)
    assert len({e.id for e in chains}) == len({e.question for e in chains}) == len(chains)


def test_each_hop_is_stated_by_one_passage_and_leads_to_the_next(chains):
    for example in chains:
        supporting = [p for p in example.passages if p.supporting]
        assert example.hops[-1].answer == example.gold
        assert holds(example.question, supporting[0].title)
        assert all(holds(after.question, before.answer) for before, after in pairwise(example.hops))
        for hop, passage in zip(example.hops, supporting, strict=True):
            assert holds(passage.text, hop.answer) and holds(hop.question, passage.title)
            assert not holds(example.question, hop.answer)


def test_only_the_last_passage_holds_the_answer(chains):
    for example in chains:
        [passage] = [p for p in example.passages if holds(p.text, example.gold)]
        assert passage.metadata == {"hop": len(example.hops) - 1}


def test_every_question_can_be_withheld_or_given_eight_passages(chains):
    for example in chains:
        assert len(with_context(example, "withheld", passages=6).passages) == 6
        assert len(with_context(example, passages=8).passages) == 8


def test_the_first_distractor_is_a_rival_answer():
    def relation(passage):
        return next(
            fact.relation
            for fact in facts.known_facts()
            if holds(fact.subject, passage.title) and holds(passage.title, fact.subject.removeprefix("the "))
            if holds(passage.text, fact.answer)
        )

    for example in make_chains("known", 3, n=30):
        [rival] = [p for p in with_context(example).passages if not p.supporting]
        assert rival.metadata == {"priority": 0}
        own = [p for p in example.passages if p.supporting]
        assert relation(rival) == relation(own[-1])


def test_no_fact_is_asked_on_both_sides(chains):
    dev, test = take_split(chains, "dev"), take_split(chains, "test")
    assert not {hop.id for e in dev for hop in e.hops} & {hop.id for e in test for hop in e.hops}
    for side in (dev, test):
        assert len({(e.metadata["world"], len(e.hops)) for e in side}) == 12


def test_invented_passages_can_share_a_corpus(chains):
    titles = [p.title for e in chains if e.metadata["world"] == "invented" for p in e.passages]
    assert len(set(titles)) == len(titles)


@pytest.mark.parametrize("world", ["known", "invented"])
def test_the_generator_is_seeded_and_nested(world):
    assert make_chains(world, 6, n=3) == make_chains(world, 6, n=8)[:3] != make_chains(world, 6, n=3, seed=1)


def test_the_table_chains_only_things_of_one_kind():
    for first, second in facts.chains_of(facts.known_facts(), 2):
        assert first.relation.answer == second.relation.subject


@pytest.mark.parametrize(
    ("world", "hops", "n", "cause"),
    [
        ("real", 1, 1, "world"),
        ("known", 7, 1, "1 to 6"),
        ("known", 6, 9999, r"has \d+"),
        ("known", 1, -1, "least"),
    ],
)
def test_impossible_requests(world, hops, n, cause):
    with pytest.raises(InputError, match=cause):
        make_chains(world, hops, n=n)


def test_invented_words_never_repeat():
    words = []
    with pytest.raises(InputError, match="run out"):
        for word in facts.invented_words(1, seed=0):
            words.append(word)
    assert len(set(words)) == len(words) > 20_000


def test_a_newer_table_is_refused(tmp_path, monkeypatch):
    (tmp_path / "table.json").write_text(json.dumps({"version": 2}))
    monkeypatch.setattr(facts, "bundled", lambda _: tmp_path / "table.json")
    with pytest.raises(InputError, match="newer"):
        facts.known_facts()
