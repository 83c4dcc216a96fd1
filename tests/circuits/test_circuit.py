"""A word's circuit, on a small real model, since a random one copies nothing."""

import json
import math
from dataclasses import asdict, replace

import pytest

from rag_circuits.circuits.circuit import circuit_at, place_of
from rag_circuits.circuits.findings import Subject
from rag_circuits.circuits.places import text_at
from rag_circuits.circuits.widget import CircuitWidget
from rag_circuits.core.diagram import Diagram, Place
from rag_circuits.core.errors import InputError
from rag_circuits.core.example import Example, Passage
from rag_circuits.core.findings import Span
from rag_circuits.models.loading import load_model
from rag_circuits.models.prompts import build_prompt

PASSAGES = (Passage("Files are kept in Port Varn.", "Germany"), Passage("Files are kept in Oslo.", "Spain"))
ANSWER = "Your files are kept in **Port Varn**. Enjoy the voucher!"
WRONG = Span(25, 34, "Port Varn", "contradicted", expected="Oslo")


@pytest.fixture(scope="module")
def model():
    return load_model("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu", dtype="float32")


def subject_for(model, country="Spain", answer=ANSWER, spans=(WRONG,), passages=PASSAGES):
    example = Example(
        "leave", f"Where are files kept in {country}?", passages, answer=answer, system="Be brief."
    )
    return Subject(model, build_prompt(model.tokenizer, example), example, answer, spans, stand_in=True)


@pytest.fixture(scope="module")
def circuit(model):
    subject = subject_for(model)
    return circuit_at(subject, place_of(subject, None))


def test_a_wrong_value_is_traced_to_its_passage_and_set_against_its_correction(circuit):
    assert circuit.summary.startswith("'Port Varn' was copied from [1], 'Germany', by ")
    assert "stand-in, SmolLM2-135M-Instruct" in circuit.summary
    sources = {node.name: node for node in circuit.nodes if node.kind == "source"}
    assert sources["Port"].predicted < -1 and sources["Port"].measured < -1
    assert sources["Oslo"].predicted > 1 and sources["Oslo"].measured > 1
    assert len(circuit.nodes) <= 30 and [node.id for node in circuit.nodes] == list(range(len(circuit.nodes)))
    for node in circuit.nodes:
        if node.place:
            assert (
                text_at(node.place, circuit.example, ANSWER)[node.place.start : node.place.end] == node.name
            )


def test_cutting_it_gives_the_other_value_and_doubling_it_does_not(circuit):
    cut = circuit.cut()
    assert cut.answer.startswith("Your files are kept in **Oslo") and "voucher" not in cut.answer
    assert (cut.predicted, cut.measured) == pytest.approx(
        (circuit.nodes[0].predicted, circuit.nodes[0].measured), abs=1e-3
    )
    doubled = circuit.scale(None, 2)
    assert doubled.measured > 0 and doubled.predicted == pytest.approx(-cut.predicted)


def test_one_heads_edge_is_counted_once(circuit):
    edge = circuit.head_edges[0]
    cut = circuit.cut([edge, edge])
    assert cut.predicted == pytest.approx(-edge.credit) and cut.predicted * cut.measured > 0


def test_a_patch_from_itself_changes_nothing_and_one_of_another_length_is_refused(model, circuit):
    same = circuit.patch(None, circuit)
    assert math.isnan(same.predicted) and same.measured == pytest.approx(0, abs=1e-3)
    longer = subject_for(model, "southern Spain")
    with pytest.raises(InputError, match="as many tokens"):
        circuit.patch(None, circuit_at(longer, place_of(longer, None), near=circuit.findings.tape))


def test_grouped_nodes_keep_their_credit_and_their_edges(circuit):
    heads = [node for node in circuit.nodes if node.kind == "heads"]
    grouped = circuit.group([node.id for node in heads], "readers")
    merged = grouped.nodes[-1]
    assert merged.name == "readers" and merged.measured is not None
    assert merged.predicted == pytest.approx(sum(node.predicted for node in heads))
    [into_word] = [edge for edge in grouped.diagram.edges if edge.source == merged.id]
    assert into_word.weight == pytest.approx(-merged.predicted)
    with pytest.raises(InputError, match="of one kind"):
        circuit.group([1, heads[0].id], "mixed")


def test_an_invented_word_has_no_source(circuit):
    start = ANSWER.index("voucher")
    invented = circuit.at(start, start + 7)
    assert invented.summary.startswith("No passage feeds 'voucher'")
    assert not [node for node in invented.nodes if node.place and node.place.passage is not None]


def test_a_diagram_survives_json_and_shows_without_a_kernel(circuit):
    assert Diagram.from_dict(json.loads(json.dumps(asdict(circuit.diagram)))) == circuit.diagram
    bundle, _ = circuit._repr_mimebundle_()
    assert "<svg" in bundle["text/html"] and bundle["text/plain"] == circuit.summary


def test_wrong_calls_name_their_cause(circuit):
    with pytest.raises(InputError, match="no node 'heads'"):
        circuit.cut("heads")
    with pytest.raises(InputError, match="must be a number"):
        circuit.scale(1, math.nan)
    for text, cause in [("11 days", "does not have '11 days'"), (" ", "give a word")]:
        with pytest.raises(InputError, match=cause):
            place_of(circuit.findings.subject, text)


@pytest.mark.parametrize(
    ("answer", "text", "wrong", "start"),
    [
        ("Take 110 or 10.", "10", None, 12),  # whole words come first
        ("10 here, 10 there", "10", 9, 9),  # and then wrong ones
        ("Near Dessel.", "dessel", None, 5),
        ("可以结转十天", "十天", None, 4),
    ],
)
def test_which_place_a_text_means(circuit, answer, text, wrong, start):
    spans = [] if wrong is None else [Span(wrong, wrong + 2, text, "contradicted")]
    subject = replace(circuit.findings.subject, answer=answer, spans=spans)
    assert place_of(subject, text) == Place("answer", start, start + len(text))


@pytest.mark.parametrize("passages", [(), PASSAGES])
@pytest.mark.parametrize("answer", ["  Yes  ", "?", "十天。", "<think>Hm.</think>\nTen\n\ndays"])
def test_any_answer_has_a_circuit(tiny_chat, answer, passages):
    subject = subject_for(tiny_chat, answer=answer, spans=(), passages=passages)
    circuit = circuit_at(subject, place_of(subject, answer.strip()[-1]))
    assert math.isfinite(circuit.cut().measured) and circuit.diagram.text == answer.strip()[-1]


def test_a_circuit_in_bfloat16_is_near_the_one_in_float32(tiny_chat, tiny_chat_folder):
    halved = load_model(tiny_chat_folder, device="cpu", dtype="bfloat16")
    subjects = [subject_for(model) for model in (tiny_chat, halved)]
    exact, rough = (circuit_at(subject, place_of(subject, None)) for subject in subjects)
    assert rough.findings.choice.target.value == pytest.approx(exact.findings.choice.target.value, abs=0.3)
    assert rough.grounding == pytest.approx(exact.grounding, abs=0.1)
    assert math.isfinite(rough.scale(None, 2).measured) and math.isfinite(rough.patch(None, rough).measured)


def test_the_widget_drives_a_real_circuit(circuit):
    widget = CircuitWidget(circuit)
    heads = [node.id for node in circuit.nodes if node.kind == "heads"]
    widget._carry_out({"action": "group", "nodes": heads, "name": "readers"})
    widget._carry_out({"action": "cut", "nodes": []})
    assert "readers" in widget._drawing and "Oslo" in widget.result.answer and "Oslo" in widget._outcome
