import re

import pandas as pd
import pytest
from fake_chat import RuleChat, WordEncoder
from routed_world import books_and_homes

import rag_circuits as rc
from rag_circuits.core.errors import InputError, ModelError
from rag_circuits.escalation.features import question_features
from rag_circuits.escalation.pipeline import choose_routes
from rag_circuits.models.chat import Reply

pytestmark = pytest.mark.usefixtures("empty_cache")
PASSAGES, EXAMPLES = books_and_homes()


def read(request):
    "Right whenever it has the author's passage, which only the graph finds from a book."
    _, text = request.messages[-1]
    if "simpler question" in text:
        return "Home of " + re.search(r"Writer\d+", request.messages[3][1])[0]
    town = "town" + re.findall(r"\d+", text)[-1]
    said = town if f"{town}." in text else "nowhere"
    return f"So.\nShort answer: {said}"


def pipeline_of(rule=read, **options):
    options.setdefault("signals", {})
    return rc.Pipeline(RuleChat(rule), PASSAGES, encoder=WordEncoder(), **options)


def test_the_two_added_policies():
    questions = ["Who is older, Ann or Bo?", "Where was the author of Salt born?", "Where is Hesby?"]
    rows = pd.DataFrame(map(question_features, questions)).assign(passage_coverage=[1, 0, 0])
    routes = choose_routes(rows, [True, True, False], suppress_comparisons=True, all_or_nothing=True)
    assert routes.tolist() == ["vanilla", "escalated", "closed"]


@pytest.mark.parametrize("escalation", ["direct", "cascade"])
def test_a_fitted_pipeline_escalates_the_questions_that_need_it(escalation):
    pipeline = pipeline_of(escalation=escalation)
    pipeline.fit(EXAMPLES[:-2])
    hard, easy = (pipeline.answer(example.question) for example in EXAMPLES[-2:])
    assert (hard.route, hard.answer, easy.route, easy.answer) == (escalation, "town19", "vanilla", "town19")
    assert bool(hard.paths) == (escalation == "direct")


def test_a_pipeline_stays_within_its_budget():
    pipeline = pipeline_of(router=lambda rows: [True], rate=0.25)
    routes = [pipeline.answer(example.question).route for example in EXAMPLES[:8]]
    assert routes == ["direct", "vanilla", "vanilla", "vanilla"] * 2


def test_a_suppressed_comparison_spends_nothing_and_a_question_over_budget_may_be_closed():
    pipeline = pipeline_of(
        router=lambda rows: [True], rate=0.3, suppress_comparisons=True, all_or_nothing=True
    )
    questions = ["is Book1 or Book2 older?", "home of Writer3?", "is Zanzibar in Book4?"]
    routed = [pipeline.answer(question) for question in questions]
    assert [each.route for each in routed] == ["vanilla", "direct", "closed"]
    assert routed[-1].passages == ()


def test_a_failed_answer_is_escalated_beyond_the_budget_and_a_second_failure_is_raised():
    def needs_links(request):
        return read(request) if "Links:" in request.messages[-1][1] else Reply(problem="too long")

    pipeline = pipeline_of(needs_links, rate=0.01)
    assert [pipeline.answer(example.question).route for example in EXAMPLES[:4:2]] == ["direct"] * 2
    with pytest.raises(ModelError, match="too long"):
        pipeline_of(lambda request: Reply(problem="too long")).answer("home of Writer9?")


def test_a_signal_is_measured_only_for_a_router_that_reads_it():
    measured = []

    def mine(chat, answers):
        measured.extend(answers)
        return [0.5] * len(answers)

    pipeline = pipeline_of(signals={"mine": mine})
    pipeline.answer("home of Writer1?")
    assert not measured
    with pytest.raises(InputError, match="each with a gold answer"):
        pipeline.fit([rc.Example("1", "home of Writer1?")])

    assert pipeline.fit(EXAMPLES[:20], rate=0.5).features[-1] == "mine"
    pipeline.answer("home of Writer1?")
    assert (len(measured), pipeline.budget.rate) == (21, 0.5)
