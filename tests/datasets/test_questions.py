import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from rag_circuits.core.errors import InputError
from rag_circuits.core.example import Example, Hop, Passage
from rag_circuits.datasets.benchmarks import BENCHMARKS, from_benchmark_record
from rag_circuits.datasets.questions import PassagePool, load_questions, take_split, with_context, with_groups

real = pytest.mark.skipif(not os.environ.get("RAG_CIRCUITS_DATA"), reason="needs RAG_CIRCUITS_DATA")


def letters(text, id="q"):
    "An example whose capital letters are its supporting passages."
    return Example(id, "?", tuple(Passage(letter, supporting=letter.isupper()) for letter in text))


def texts(example):
    return "".join(passage.text for passage in example.passages)


def stepped(id, *steps):
    hops = tuple(Hop("?", "!", step) for step in steps)
    return Example(id, f"{id}?", hops=hops, metadata={"benchmark": "musique", "n_hops": len(steps)})


def test_groups_follow_shared_steps_and_wording():
    examples = [
        stepped("p", "a", "b"),
        stepped("q", "c", "d"),
        stepped("r", "b", "c"),
        stepped("s", "x", "y"),
    ]
    examples += [
        Example("t", "Who is  Orla?"),
        Example("u", "who is orla"),
        Example("v", "Who?", group="own"),
    ]
    p, q, r, s, t, u, v = (example.group for example in with_groups(examples))
    assert p == q == r != s
    assert t == u != v == "own"


def test_sides_are_fixed_and_about_a_quarter_is_for_development():
    examples = [Example(str(n), f"Who lives at number {n}?") for n in range(400)]
    dev, test = take_split(examples, "dev"), take_split(examples, "test")
    assert [e.id for e in dev[:5]] == ["9", "35", "18", "20", "85"]
    assert 80 < len(dev) < 120
    assert sorted(e.id for e in dev + test) == sorted(e.id for e in examples)
    assert take_split(examples[199::-1], "dev") == [e for e in dev if int(e.id) < 200]


def test_a_musique_group_with_three_hops_is_test():
    pairs = [stepped(f"two{n}", f"{n}a", f"{n}b") for n in range(40)]
    triples = [stepped(f"three{n}", f"{n}b", f"{n}c", f"{n}d") for n in range(40)]
    assert take_split(pairs, "dev")
    assert take_split(pairs + triples, "dev") == []


def test_contexts_are_exact_and_nested():
    example = letters("ABcdefgh")
    four, five = (set(texts(with_context(example, passages=k))) for k in (4, 5))
    assert {"A", "B"} < four < five and (len(four), len(five)) == (4, 5)
    withheld = texts(with_context(example, "withheld"))
    assert len(withheld) == 4 and withheld.islower() and four - {"A", "B"} < set(withheld)
    assert sorted(texts(with_context(example, "supporting"))) == ["A", "B"]
    assert with_context(example, "none").passages == ()


def test_order_depends_on_seed_and_id_and_not_on_the_file():
    assert {texts(with_context(letters("ABcdefgh", str(n)))).index("A") for n in range(40)} == {0, 1, 2, 3}
    assert len({texts(with_context(letters("ABcdefgh"), seed=seed)) for seed in range(10)}) > 5
    assert with_context(letters("ABcdefgh")) == with_context(letters("hgfedcBA"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [("ABc", "too few"), ("ABccc", "too few"), ("ABCDEf", "too many"), ("abcd", "no passage marked")],
)
def test_a_context_is_never_short(text, cause):
    with pytest.raises(InputError, match=cause):
        with_context(letters(text))


def test_borrowed_distractors_do_not_hold_the_answer():
    own = Passage("It is on the Aul.", "Hesby", supporting=True)
    unfair = [own, Passage("The AUL floods."), Passage("A river.", "Aul"), Passage("A port.", "Hesby")]
    pool = PassagePool([*unfair, Passage("Paul sings."), Passage("Orla makes glass.")])
    example = Example("q", "?", (own,), gold="Aul")
    chosen = with_context(example, passages=3, pool=pool).passages
    assert {p.text for p in chosen if not p.supporting} == {"Paul sings.", "Orla makes glass."}
    with pytest.raises(InputError, match="too few"):
        with_context(example, passages=4, pool=pool)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    def paragraphs(n):
        return [
            {"title": f"T{j}", "paragraph_text": f"Text {n}.{j}", "is_supporting": j < 2}
            for j in range(8 if n % 5 else 3)
        ]

    musique = [{"id": n, "question": f"Q{n}?", "answer": "A", "paragraphs": paragraphs(n)} for n in range(60)]
    nq = [{"question": f"Q{n}?", "answers": [f"A{n}"], "text": f"It is A{n}."} for n in range(60)]
    (tmp_path / "musique.json").write_text(json.dumps(musique))
    (tmp_path / "nq.json").write_text(json.dumps(nq))
    monkeypatch.setenv("RAG_CIRCUITS_DATA", str(tmp_path))


@pytest.mark.usefixtures("folder")
def test_questions_that_are_passed_over_are_counted():
    everything = load_questions("musique", split="test", context="none")
    short = sum(int(e.id) % 5 == 0 for e in everything)
    with pytest.warns(UserWarning, match=f"{short} with too few distractors"):
        questions = load_questions("mix-musique", split="test", passages=2)
    assert [e.id for e in questions] == [e.id for e in everything if int(e.id) % 5]
    assert {len(e.passages) for e in questions} == {5}
    with pytest.raises(InputError, match=f"has {len(questions)} questions, not the 99"):
        load_questions("mix-musique", split="test", n=99)


@pytest.mark.usefixtures("folder")
def test_samples_are_nested_and_the_seed_changes_only_contexts():
    many, other = (load_questions("nq", split="test", n=12, seed=seed) for seed in (0, 1))
    assert load_questions("nq", split="test", n=5) == many[:5]
    assert {len(e.passages) for e in many} == {4}
    assert many != other
    assert [replace(e, passages=()) for e in many] == [replace(e, passages=()) for e in other]


@pytest.mark.usefixtures("folder")
def test_nothing_depends_on_pythons_hash_seed():
    code = (
        "from rag_circuits.datasets.questions import load_questions\n"
        "for name in ('nq', 'chains'): print(ascii(load_questions(name, split='test', n=20, passages=7)))"
    )
    seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    other = subprocess.check_output([sys.executable, "-c", code], env={**os.environ, "PYTHONHASHSEED": seed})
    here = [ascii(load_questions(name, split="test", n=20, passages=7)) for name in ("nq", "chains")]
    assert other.decode().splitlines() == here


@pytest.mark.parametrize(
    "options",
    [{"split": "train"}, {"context": "gold"}, {"n": -1}, {"n": "3"}, {"passages": 0}, {"seed": 0.5}],
)
def test_bad_options_are_named(options):
    with pytest.raises(InputError, match=rf"\b{next(iter(options))}\b"):
        load_questions("chains", **{"split": "dev", **options})


@real
@pytest.mark.filterwarnings("ignore:.*passed over")
@pytest.mark.parametrize("name", BENCHMARKS)
def test_real_splits_share_no_step_or_question(name):
    dev, test = (load_questions(name, split=split) for split in ("dev", "test"))
    dev_keys, test_keys = (
        {e.question for e in s} | {h.id for e in s for h in e.hops if h.id} for s in (dev, test)
    )
    assert not dev_keys & test_keys
    assert {len(e.passages) for e in dev + test} == {4}


def test_a_context_of_sentences_keeps_the_evidence_and_a_distractor():
    marked = from_benchmark_record(
        {
            "question": "Where?",
            "answer": "Leeds",
            "context": [["A", ["One.", " Two.", " Three."]], ["B", ["Noise here.", " More noise."]]],
            "supporting_facts": [["A", 0], ["A", 2]],
        }
    )
    found = with_context(marked, "sentences", passages=1).passages
    assert {p.text: p.supporting for p in found} == {"One. Three.": True, "Noise here.": False}
    told = Passage("She writes. She left Cork. She was born in Leeds. Leeds is large.", supporting=True)
    unmarked = replace(marked, passages=(told, marked.passages[1]), hops=(Hop("?", "Cork"),))
    texts = {p.text for p in with_context(unmarked, "sentences", passages=2).passages}
    assert texts == {"She left Cork. She was born in Leeds.", "Noise here."}


def test_a_file_of_your_own_is_a_data_set(tmp_path):
    (file := tmp_path / "my faq.v2.csv").write_text(
        "question,context,answer,gold,split\n"
        "Who?,Ann did.,Bo,Ann,\nWhen?,In May.,,May,Dev\nWhy?,For fun.,,fun,x\n"
    )
    test, dev = (load_questions(str(file), split=s, n=200, context="sentences") for s in ("test", "dev"))
    assert [(e.question, e.gold, e.answer, e.passages[0].text) for e in test] == [
        ("Who?", "Ann", None, "Ann did."),
        ("Why?", "fun", None, "For fun."),
    ]
    assert [(e.question, e.metadata["benchmark"]) for e in dev] == [("When?", "my faq.v2")]


def test_a_file_in_a_benchmarks_layout_keeps_its_labels(tmp_path):
    context = [["A", ["Yes."]], ["B", ["No."]], ["C", ["Maybe."]]]
    record = {"question": "Is it?", "answer": "yes", "context": context, "supporting_facts": [["A", 0]]}
    (file := tmp_path / "mine.json").write_text(json.dumps([record]))
    [found] = load_questions(str(file), split="test", passages=2)
    assert found.gold == "yes" and sorted(p.supporting for p in found.passages) == [False, True]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"question": "Who?", "passages": ["Ann."], "answer": "Ann"}', "rename that field to `gold`"),
        ('{"question": "Who?", "passages": ["Ann."], "gold": "Ann"}\n{"question": ', "can't be read"),
        ('{"question": "Who?", "passages": ["Ann."], "gold": "Ann", "split": "dev"}', "has 0 questions"),
    ],
)
def test_an_unusable_file_of_questions_is_refused(tmp_path, line, cause):
    (file := tmp_path / "mine.jsonl").write_text(line)
    with pytest.raises(InputError, match=cause):
        load_questions(str(file), split="test", n=5)
