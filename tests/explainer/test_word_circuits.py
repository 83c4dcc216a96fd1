"""Which explanations carry a circuit, and `why.circuit`."""

import pytest

import rag_circuits as rc
from rag_circuits.circuits.unit_index import UnitIndex
from rag_circuits.core.errors import InputError

QUESTION = "Which river flows through Tarnwick?"
PASSAGES = ["Hesby is a port on the river Aul.", "Tarnwick stands on the river Dessel."]
WRONG = "Tarnwick is on the Aul."


def test_the_first_wrong_words_have_a_diagram_which_is_cached(tiny_chat, empty_cache, monkeypatch):
    why = rc.explain(tiny_chat, QUESTION, PASSAGES, answer=WRONG)
    assert why.diagram.text == why.spans[0].text and why.diagram.stand_in
    assert why.circuit().summary == why.diagram.summary
    assert why.circuit("Tarnwick", against="Hesby").diagram.against == "Hesby"

    monkeypatch.delattr("rag_circuits.explainer.word_circuits.circuit_at")
    assert rc.explain(tiny_chat, QUESTION, PASSAGES, answer=WRONG).diagram == why.diagram


def test_a_sound_answer_a_fast_trace_and_no_trace_have_no_diagram(tiny_chat):
    assert rc.explain(tiny_chat, QUESTION, PASSAGES, answer="Tarnwick is on the Dessel.").diagram is None
    assert rc.explain(tiny_chat, QUESTION, PASSAGES, answer=WRONG, fast=True).diagram is None
    untraced = rc.explain(tiny_chat, QUESTION, PASSAGES, answer=WRONG, trace="none")
    with pytest.raises(InputError, match="not traced, so it can't have a circuit"):
        untraced.circuit("Aul")


def test_an_index_gives_the_units_their_contexts(tiny_chat, tmp_path, monkeypatch):
    monkeypatch.setattr("rag_circuits.circuits.findings._LEAST", 1e-6)
    UnitIndex.build(tiny_chat, PASSAGES).save(tmp_path / "units.safetensors")
    why = rc.explain(tiny_chat, QUESTION, PASSAGES, answer=WRONG, index=tmp_path / "units.safetensors")
    for nodes in (why.diagram.nodes, why.circuit().nodes):
        units = [node for node in nodes if node.kind == "unit"]
        assert units and all("⟦" in node.details[0] for node in units)
