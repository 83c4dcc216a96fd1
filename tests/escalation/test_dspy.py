"""The DSPy module and metric, with the real package and its own dummy language model."""

from functools import partial

import dspy
import pytest
from dspy.utils import DummyLM
from fake_chat import WordEncoder
from routed_world import books_and_homes

import rag_circuits as rc
from rag_circuits.core.errors import InputError, ModelError
from rag_circuits.escalation.dspy import RoutedRAG, verdict_metric

PASSAGES, EXAMPLES = books_and_homes()
TWO_HOPS = "where is the author of Book7 from?"
FERRY = ["The ferry takes 90 cars."]


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path, empty_cache):
    "DSPy keeps its files in a temporary folder, and fetches no price list."
    monkeypatch.setenv("DSPY_CACHEDIR", str(tmp_path / "dspy"))
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "true")


def program_of(passages=PASSAGES, **options):
    return RoutedRAG(passages, encoder=WordEncoder(), **options)


def reply(answer):
    return {"sentence": answer, "answer": answer}


def last_prompt(lm):
    return lm.history[-1]["messages"][-1]["content"]


def asking(question):
    return dspy.Example(question=question).with_inputs("question")


@pytest.mark.parametrize(
    ("escalation", "between"), [("direct", []), ("cascade", [{"sub_question": "home of Writer7?"}])]
)
def test_an_unsure_answer_is_escalated_and_the_model_then_reads_the_missing_passage(escalation, between):
    lm = DummyLM([reply("I am not sure, but it might be a port."), *between, reply("town7")])
    with dspy.context(lm=lm):
        prediction = program_of(escalation=escalation)(question=TWO_HOPS)

    assert (prediction.route, prediction.answer) == (escalation, "town7")
    assert rc.Passage("Home: town7.", "Writer7") in prediction.passages
    assert "town7." not in lm.history[0]["messages"][-1]["content"]
    assert "Writer7: Home: town7." in last_prompt(lm)
    assert ("Book7 -> " in last_prompt(lm)) == (escalation == "direct")


def test_a_reply_that_cannot_be_parsed_is_escalated_and_a_second_is_raised():
    program = program_of(router=lambda rows: [False])
    with dspy.context(lm=DummyLM({"Book7 -> ": reply("town7")})):
        assert program(question=TWO_HOPS).route == "direct"
    with dspy.context(lm=DummyLM({})), pytest.raises(ModelError, match=r"^the model gave no answer: [^\n]+$"):
        program(question=TWO_HOPS)


def test_its_router_is_trained_on_dspys_answers():
    examples = EXAMPLES[:12]
    first = [reply("nowhere" if "Book" in example.question else example.gold) for example in examples]
    second = [reply(example.gold) for example in examples]
    program = program_of()
    with dspy.context(lm=DummyLM([*first, *second, reply("nowhere"), reply("town7"), reply("town7")])):
        program.pipeline.fit(examples)
        routes = [program(question=question).route for question in (TWO_HOPS, "home of Writer7?")]
    assert routes == ["direct", "vanilla"]


def test_threads_share_one_budget():
    program = program_of(router=lambda rows: [True], rate=0.25)
    questions = [asking(example.question) for example in EXAMPLES[:16]]
    escalated = dspy.Evaluate(
        devset=questions, metric=lambda _, given: given.route == "direct", num_threads=4
    )
    with dspy.context(lm=DummyLM({"": reply("a town")})):
        assert escalated(program).score == 25


def test_an_optimiser_keeps_only_supported_answers_and_its_result_is_used_and_saved(tmp_path):
    passages = [*FERRY, "The bridge opened in 1994."]
    program = program_of(passages, router=lambda rows: [False])
    questions = [asking("How many cars does the ferry take?"), asking("When did the bridge open?")]
    lm = DummyLM({"How many": reply("It takes 60 cars."), "When did": reply("It opened in 1994.")})
    with dspy.context(lm=lm):
        assert dspy.Evaluate(devset=questions, metric=verdict_metric, num_threads=2)(program).score == 50
        optimiser = dspy.BootstrapFewShot(metric=verdict_metric, max_labeled_demos=0)
        tuned = optimiser.compile(program, trainset=questions)
        tuned(question="How many cars fit?")

    [predictor] = tuned.predictors()
    assert [demo.answer for demo in predictor.demos] == ["It opened in 1994."]
    assert "It opened in 1994." in lm.history[-1]["messages"][-2]["content"]
    assert not program.reader.respond.demos
    assert tuned.pipeline.routes.graph is program.pipeline.routes.graph
    assert tuned.pipeline.budget is not program.pipeline.budget

    tuned.save(tmp_path / "program.json")
    program.load(tmp_path / "program.json")
    assert [demo["answer"] for demo in program.reader.respond.demos] == ["It opened in 1994."]


@pytest.mark.parametrize(
    ("answer", "score"), [("It takes 90 cars.", 1), ("It takes 60 cars.", 0), ("I don't know.", 0), ("", 0)]
)
def test_only_a_supported_answer_scores(answer, score):
    example = dspy.Example(question="How many cars does the ferry take?", context=FERRY[0], answer="90")
    metric = partial(verdict_metric, passages="context")
    assert metric(example, dspy.Prediction(answer=answer), None, "respond", None) == score


def test_the_metric_reads_what_the_program_retrieved_and_never_the_gold_answer():
    example = dspy.Example(question="How many cars does the ferry take?", passages=FERRY, answer="90")
    assert verdict_metric(example, dspy.Prediction(answer="It takes 90 cars.", passages=[])) == 0
    with pytest.raises(InputError, match="needs a field named 'answer', and was given: response"):
        verdict_metric(example, dspy.Prediction(response="It takes 90 cars."))


def test_bad_options_are_refused():
    with pytest.raises(InputError, match="takes no signals"):
        program_of(signals={})
    with pytest.raises(InputError, match="unknown escalation"):
        program_of(escalation="graph")
