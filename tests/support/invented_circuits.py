"""Invented diagrams, and a circuit that needs no model."""

from dataclasses import dataclass, replace

import numpy as np

from rag_circuits.core.credit import Credit
from rag_circuits.core.diagram import CircuitEdge, CircuitNode, Diagram, Place
from rag_circuits.core.errors import InputError
from rag_circuits.core.example import Example, Passage
from rag_circuits.core.findings import Check, Diagnosis, Evidence, Finding, Judged, Risk, Span
from rag_circuits.models.prompts import build_prompt
from rag_circuits.viewer.shown import ShownAnswer, ShownTrace
from rag_circuits.viewer.words import passage_sentences

QUESTION = "How many days of leave can I carry over in the UK?"
PASSAGES = (
    Passage("Staff get 30 days a year. You may carry over 10 days until March.", "Annual leave: Germany"),
    Passage("Staff get 25 days a year. Up to 5 days roll on to the next.", "Annual leave: UK", "uk.md"),
)
ANSWER = "You can carry over **10** days of leave."
EXAMPLE = Example("leave", QUESTION, PASSAGES, answer=ANSWER)
SUMMARY = (
    "'10** days' was copied from [1], 'Annual leave: Germany', by five heads in layers 14 to 23. "
    "They matched on 'carry over', and 'UK' played almost no part."
)


def place(words, field, passage=None):
    texts = {"question": QUESTION, "answer": ANSWER}
    text = texts[field] if passage is None else getattr(PASSAGES[passage], field)
    start = text.index(words)
    return Place(field, start, start + len(words), passage)


HEADS = ("Layer 19, head 4: −1.4", "Layer 21, head 0: −1.1", "Layer 23, head 7: −0.6")
NODES = (
    CircuitNode(0, "word", "10** days", "the answer", -5.2, -4.8, place("10** days", "answer")),
    CircuitNode(1, "heads", "2 heads in layers 14 to 15", "read [1]", -1.2, -0.9),
    CircuitNode(2, "heads", "3 heads in layers 19 to 23", "read [1]", -3.1, -3.4, details=HEADS),
    CircuitNode(3, "heads", "1 head in layer 27", "reads [2]", 0.7, 0.4),
    CircuitNode(
        4, "source", "10 days", "passage [1], Annual leave: Germany", -4.3, -4.0, place("10 days", "text", 0)
    ),
    CircuitNode(5, "source", "5 days", "passage [2], Annual leave: UK", 0.7, 0.5, Place("text", 32, 38, 1)),
    CircuitNode(6, "cue", "carry over", "question", -1.9, -1.6, place("carry over", "question")),
    CircuitNode(7, "cue", "UK", "question", 0.2, 0.04, place("UK", "question")),
    CircuitNode(8, "cue", "How many", "question", -0.6, None, place("How many", "question")),
    CircuitNode(9, "cue", "carry over", "passage [1]", -1.5, -1.2, place("carry over", "text", 0)),
    CircuitNode(10, "cue", "UK", "title of [2]", 0.3, 0.2, place("UK", "title", 1)),
    CircuitNode(
        11, "unit", "Neuron 812, layer 26", "promotes 10, ten", -0.9, -0.7, details=("within 10 days",)
    ),
    CircuitNode(12, "unit", "Neuron 77, layer 29", "promotes days, weeks", -0.4, -0.5),
)
VALUES = [
    (1, 0, 1.2),
    (2, 0, 3.1),
    (3, 0, -0.7),
    (4, 1, 1.2),
    (4, 2, 3.1),
    (5, 3, -0.7),
    (11, 0, 0.9),
    (12, 0, 0.4),
]
LOOKS = [(6, 1, 0.5), (6, 2, 1.4), (7, 3, -0.2), (8, 1, 0.6), (9, 2, 1.5), (10, 3, -0.3)]
EDGES = (*(CircuitEdge(*ends, "value") for ends in VALUES), *(CircuitEdge(*ends, "look") for ends in LOOKS))
DIAGRAM = Diagram("10** days", "5 days", SUMMARY, NODES, EDGES, -0.4, "me/toy")


def unsourced(start, end):
    "The diagram of some words of the answer that no passage feeds."
    text = ANSWER[start:end]
    word = CircuitNode(0, "word", text, "the answer", -0.9, -0.7, Place("answer", start, end))
    nodes = (word, replace(NODES[11], id=1))
    edges = (CircuitEdge(1, 0, 0.9, "value"),)
    return Diagram(text, None, f"No passage feeds '{text}'.", nodes, edges, None, "me/toy")


@dataclass(frozen=True)
class FakeResult:
    predicted: float
    measured: float
    answer: str


@dataclass(frozen=True)
class FakeCircuit:
    diagram: Diagram = DIAGRAM
    example: Example = EXAMPLE
    answer: str = ANSWER

    def at(self, start, end):
        if self.answer[start:end] == "of":
            raise InputError("<b>'of'</b> has no circuit")
        return replace(self, diagram=unsourced(start, end))

    def cut(self, node_ids):
        return self.scale([0] if node_ids is None else node_ids, 0.0)

    def scale(self, node_ids, factor):
        predicted = (1 - factor) * sum(self.diagram.nodes[number].predicted for number in node_ids)
        answer = self.answer.replace("10", "5") if predicted < -3 else self.answer
        return FakeResult(predicted, predicted / 2, answer)

    def group(self, node_ids, name):
        members = [self.diagram.nodes[number] for number in node_ids]
        if len({node.kind for node in members}) > 1:
            raise InputError("a group's nodes must be of one kind")
        first = members[0]
        merged = replace(first, name=name, predicted=sum(node.predicted for node in members), measured=None)
        kept = [merged if node is first else node for node in self.diagram.nodes if node not in members[1:]]
        numbers = {node.id: number for number, node in enumerate(kept)}
        numbers |= dict.fromkeys(node_ids, numbers[first.id])
        nodes = tuple(replace(node, id=numbers[node.id]) for node in kept)
        edges = tuple(
            replace(edge, source=numbers[edge.source], target=numbers[edge.target])
            for edge in self.diagram.edges
        )
        return replace(self, diagram=replace(self.diagram, nodes=nodes, edges=edges))


def explained(tokenizer):
    "The viewer's data for the answer: invented credits, two stretches of wrong words, and the diagram."
    prompt = build_prompt(tokenizer, EXAMPLE)
    values = np.random.default_rng(0).normal(size=len(prompt)) ** 5
    zeros = np.zeros(len(prompt))
    credit = Credit(prompt, values.sum(), values, zeros, zeros)
    words = [passage_sentences(credit, number, passage) for number, passage in enumerate(PASSAGES)]
    info = {"model": "me/toy", "revision": "abc", "dtype": "float32", "device": "cpu", "prompt": "short"}
    trace = ShownTrace(
        credit=credit, words=words, sources=None, graph=None, metrics={}, info=info, stand_in=True
    )

    wrong = NODES[0].place
    evidence = Evidence(1, 26, len(PASSAGES[1].text), PASSAGES[1].text[26:])
    spans = (
        Span(wrong.start, wrong.end, "10** days", "contradicted", evidence, "5 days"),
        Span(34, 39, "leave", "unsupported"),
    )
    judged = (Judged(0, len(ANSWER), "contradicted", 0.9),)
    check = Check("contradicted", 0.9, judged, spans)
    finding = Finding("distractor", "It says “10** days”, where [2] says “5 days”.", passage=0)
    return ShownAnswer(
        example=EXAMPLE,
        answer=ANSWER,
        response=ANSWER,
        diagnosis=Diagnosis(finding, Risk.of(check, judged), check),
        outcome="flagged",
        judged=judged,
        trace=trace,
        diagram=replace(DIAGRAM, stand_in=True),
    )
