"""The shipped checker, through `rc.check`."""

import pytest

import rag_circuits as rc
from rag_circuits.checking.adapters import Adapter, shipped_adapter
from rag_circuits.checking.checker import Checker, windows_of
from rag_circuits.checking.encoder import tokenized
from rag_circuits.checking.reading import read_answer
from rag_circuits.core.errors import InputError
from rag_circuits.core.example import Example, Passage

FERRY = "The ferry takes 90 cars and 400 passengers. Dogs are not allowed on the upper deck."
MUSEUM = "The museum was founded by Ida Marsh in 1931. Entry costs 12 euros."
CARS = "How many cars does the ferry take?"
WRONG = ("contradicted", "unsupported")


@pytest.mark.parametrize(
    ("question", "answer", "verdicts", "wrong", "expected"),
    [
        (CARS, "There is room on the ferry for ninety cars.", ["supported"], None, None),
        (CARS, "Congratulations! The ferry takes 90 cars. Have a lovely trip.", ["supported"], None, None),
        (CARS, "The ferry takes 60 cars.", ["contradicted"], "60", "90"),
        (
            "When was it founded?",
            "**The museum** was founded in **1913** [2].",
            ["contradicted"],
            "1913",
            "1931",
        ),
        ("Can my dog go up?", "Dogs are allowed on the upper deck.", ["contradicted"], "allowed", None),
        ("What is entry?", "Entry costs 12 euros. Its rooftop bar serves cocktails.", WRONG, "rooftop", None),
        ("Is there a discount?", "I'm not sure, but you also get a free voucher.", WRONG, "voucher", None),
        ("What do 3 tickets cost?", "Three tickets come to 36 euros.", ["supported"], None, None),
        ("What do 3 tickets cost?", "3 × 12 euros = 38 euros.", ["contradicted"], "38", "36"),
        (CARS, "<think>Perhaps 500 cars?</think>The ferry takes 90 cars.", ["supported"], None, None),
        ("When does it sail?", "I can't find the timetable in the documents.", ["refused"], None, None),
        ("When does it sail?", "I don't know.", ["refused"], None, None),
        ("Quanto è grande?", "Il traghetto porta sessanta auto e molti ospiti.", ["unchecked"], None, None),
    ],
)
def test_verdicts_and_wrong_words(question, answer, verdicts, wrong, expected):
    checked = rc.check(question, [FERRY, MUSEUM], answer)
    assert checked.verdict in verdicts and bool(checked.spans) == bool(wrong)
    assert checked.risk == max(sentence.risk for sentence in checked.sentences)
    for span in checked.spans:
        assert answer[span.start : span.end] == span.text
        shown = span.evidence
        assert not shown or (FERRY, MUSEUM)[shown.passage][shown.start : shown.end] == shown.text
    assert not wrong or wrong in " ".join(span.text for span in checked.spans)
    assert not expected or expected in checked.spans[0].expected


def test_another_countrys_rule_is_contradicted_and_its_source_is_named():
    rule = "You may carry over up to {} days of unused leave."
    passages = [
        Passage(rule.format(10), "Annual leave: Germany"),
        Passage(rule.format(5), "Annual leave: UK"),
    ]
    question = "I work in the UK. How much leave can I carry over?"
    [span] = rc.check(question, passages, rule.format(10)).spans
    assert (span.kind, span.expected, span.taken_from, span.evidence.passage) == (
        "contradicted",
        "5 days",
        0,
        1,
    )
    assert rc.check(question, passages, rule.format(5)).verdict == "supported"


def test_a_passage_in_another_language_does_not_switch_the_check_off():
    assert rc.check(
        CARS, [FERRY, "Паром отправляется каждый час от главного причала."], "It takes 60 cars."
    ).spans


@pytest.mark.parametrize(
    ("question", "is_off"),
    [
        ("How do I reset my password?", True),
        ("What does a ticket for the ferry cost?", True),
        ("How big is the boat?", False),
        ("Summarise this.", False),
        ("Your task is to write a brief and neutral description. Do not add any information.", False),
    ],
)
def test_an_answer_to_another_question(question, is_off):
    assert rc.check(question, [FERRY], FERRY).off_question is is_off


def test_invented_names_that_look_foreign_are_flagged():
    answer = "Paella valenciana, bruschetta, ossobuco, focaccia, cannoli siciliani, zabaglione."
    assert rc.check("What is on the menu of the ferry?", ["The ferry sells only soup."], answer).spans


def test_with_no_passages_a_claim_is_unsupported():
    assert rc.check(CARS, [" "], "The ferry takes 90 cars.").verdict == "unsupported"


def test_a_citation_is_checked_for_support():
    answer = "The ferry takes 90 cars [1]. Entry costs 12 euros [1]. Ida Marsh founded the museum. [3]"
    citations = rc.check("What of the ferry and the museum?", [FERRY, MUSEUM], answer).citations
    assert [(each.sentence, each.number, each.supports) for each in citations] == [
        (0, 1, True),
        (1, 1, False),
        (2, 3, False),
    ]
    assert citations[2].status == "missing"


def test_answers_checked_together_get_what_they_get_alone():
    checker = Checker()
    example = Example("1", CARS, (Passage(FERRY),))
    windows = [
        windows_of(read_answer(example, text))[0] for text in ("90.", "It has room for 90 cars in all.")
    ]
    inputs = [tokenized(window, checker.scorer.load().tokenizer) for window in windows]
    [alone] = checker.scorer.load()(inputs[:1])
    together = checker.scorer.load()(inputs)[0]
    assert (alone - together).abs().max() < 0.1 < alone.abs().max()


def test_a_check_loads_no_language_model_and_writes_nothing(empty_cache, monkeypatch):
    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", None)
    assert rc.check(
        CARS, [FERRY], "The ferry takes 60 cars.", history=[{"role": "user", "content": "Hi"}]
    ).spans
    assert not empty_cache.exists()


@pytest.mark.parametrize(
    ("arguments", "message"), [((CARS, [FERRY], None), "must be text"), (("", [FERRY], "A"), "question")]
)
def test_bad_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        rc.check(*arguments)


def test_an_adapters_file(tmp_path):
    path = tmp_path / "checker.safetensors"
    shipped_adapter().save(path)
    assert Adapter.load(path).digest == shipped_adapter().digest
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="damaged"):
        rc.check(CARS, [FERRY], "It takes 90 cars.", detector=path)
