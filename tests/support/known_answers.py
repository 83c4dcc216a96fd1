"""Explanations with chosen verdicts and invented credits, for what is built on them. No model runs."""

from dataclasses import asdict

import numpy as np

from rag_circuits.core.credit import Credit, answer_sentences
from rag_circuits.core.example import Example, Passage
from rag_circuits.core.findings import Check, Diagnosis, Evidence, Finding, Judged, Risk, Span
from rag_circuits.core.graph import Graph, NodeKind, make_edges, make_nodes
from rag_circuits.explainer.assembly import explanation_of
from rag_circuits.models.prompts import build_prompt
from rag_circuits.tracing.method import Method

INFO = {"model": "me/toy", "revision": "abc", "dtype": "float32", "device": "cpu", "prompt": "short"}
INFO |= asdict(Method())
VERDICTS = {
    "none": "supported",
    "contradiction": "contradicted",
    "refused": "refused",
    "unknown": "unchecked",
}
ANSWER = (
    "Refunds work like this:\n\n- Cancel **60 days** ahead.\n- Keep your receipt.\n\n"
    + "We then pay you. " * 8
)


def known(tokenizer, id, cause="none", question=None, *, passage="Cancel 30 days ahead.", **own):
    "`own` may have the `risk`, why it is `outside` the validated range, the grade and the metadata."
    risk, outside, correct = own.pop("risk", 0.5), own.pop("outside", None), own.pop("correct", None)
    passages = (Passage(passage, source="refunds.md"), Passage("The shop opens at nine. " * 40))
    example = Example(id, question or f"What about {id}?", passages, answer=ANSWER, metadata=own)
    prompt = build_prompt(tokenizer, example)
    values, zeros = np.random.default_rng(0).normal(size=len(prompt)), np.zeros(len(prompt))
    nodes = make_nodes(NodeKind.STATE, len(prompt) - np.array([90, 60, 1]), [0, 1, 2])
    verdict, at = VERDICTS.get(cause, "unsupported"), ANSWER.index("60 days")
    span = Span(at, at + 7, "60 days", verdict, Evidence(0, 0, len(passage), passage), "30 days")
    spans = (span,) * (verdict in ("contradicted", "unsupported"))
    judged, count = Judged(0, len(ANSWER), verdict, risk), len(answer_sentences(prompt))
    return explanation_of(
        example=example,
        answer=ANSWER,
        response=ANSWER,
        cut_off=False,
        credit=Credit(prompt, values.sum(), values, zeros, zeros),
        graph=Graph(nodes, make_edges([0, 1], 2, [2, -1]), prompt, INFO),
        correct=correct,
        diagnosis=Diagnosis(
            Finding(cause, f"A summary of {id}."),
            Risk(risk, (risk,) * count, "not supported", outside=outside),
            Check(verdict, risk, (judged,), spans),
        ),
        info=INFO,
        judged=(judged,) * count,
    )
