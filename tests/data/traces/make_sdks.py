"""Write exports through the LangSmith and Langfuse SDKs' own models, with no network.

Needs `pip install langchain-core langsmith langfuse`.
Langfuse 3 gives whole traces, and 5 single observations.
"""

import json
from datetime import UTC, datetime, timedelta
from pathlib import Path
from uuid import uuid4

from langchain_core.documents import Document
from langchain_core.language_models import FakeListChatModel
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import RunnablePassthrough
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
from langfuse import api
from langsmith._internal._serde import dumps_json
from langsmith.schemas import Run

HERE = Path(__file__).parent
RECORDS = [json.loads(line) for line in (HERE.parent / "logs/plain.jsonl").read_text("utf-8").splitlines()]
START = datetime(2025, 1, 1, tzinfo=UTC)
CASES = [*((record, "") for record in RECORDS), (RECORDS[0], "llm"), (RECORDS[1], "retriever")]


class Fixed(BaseRetriever):
    texts: list[str]

    def _get_relevant_documents(self, query):
        return [Document(text, metadata={"source": f"doc{n}.md"}) for n, text in enumerate(self.texts)]


def flattened(run):
    return [run, *(each for child in run.child_runs for each in flattened(child))]


def langsmith_runs(record, missing):
    context = Fixed(texts=record["passages"]) | (lambda found: "\n\n".join(d.page_content for d in found))
    prompt = ChatPromptTemplate([("system", "Answer from this:\n{context}"), ("user", "{question}")])
    chain = {"context": context, "question": RunnablePassthrough()} | prompt
    collector, model = RunCollectorCallbackHandler(), FakeListChatModel(responses=[record["answer"]])
    collector._schema_format = "original+chat"  # as the tracer that sends runs to LangSmith has it
    (chain | model).invoke(record["question"], {"callbacks": [collector], "metadata": {"retriever": "v2"}})
    names = ["id", "name", "run_type", "start_time", "end_time", "inputs", "outputs", "trace_id"]
    for run in (
        run
        for run in flattened(collector.traced_runs[0])
        if run.run_type.replace("chat_model", "llm") != missing
    ):
        fields = {name: getattr(run, name) for name in [*names, "parent_run_id", "dotted_order"]}
        fields["run_type"] = run.run_type.replace("chat_model", "llm")
        yield Run(**json.loads(dumps_json(fields)), extra={"metadata": run.metadata}).model_dump_json()


def complete(model, /, **fields):
    "The model, with an empty value for each required field that is not given."
    empty = {"str": "", "float": 0.0, "bool": False, "List": [], "Dict": {}}
    if hasattr(model, "model_fields"):
        needed = {name: field.annotation for name, field in model.model_fields.items() if field.is_required()}
    else:
        needed = {name: field.outer_type_ for name, field in model.__fields__.items() if field.required}
    return model(**{name: empty.get(getattr(kind, "__name__", "")) for name, kind in needed.items()} | fields)


def langfuse_steps(record, missing, trace):
    texts = record["passages"]
    sent = [
        {"role": "system", "content": "Answer from this:\n" + "\n\n".join(texts)},
        {"role": "user", "content": record["question"]},
    ]
    found = [{"page_content": text, "metadata": {"source": f"doc{n}.md"}} for n, text in enumerate(texts)]
    back = {"role": "assistant", "content": record["answer"]}
    steps = {
        "retriever": {"type": "RETRIEVER", "input": record["question"], "output": found},
        "llm": {"type": "GENERATION", "input": sent, "output": back, "model": "big-model"},
    }
    return [
        {"id": uuid4().hex, "trace_id": trace, "start_time": START + timedelta(seconds=n), **step}
        for n, (kind, step) in enumerate(steps.items())
        if kind != missing
    ]


def langfuse_trace(record, missing):
    steps, usage = (
        langfuse_steps(record, missing, trace := uuid4().hex),
        {"input": 0, "output": 0, "total": 0},
    )
    observations = [complete(api.ObservationsView, level="DEFAULT", usage=usage, **step) for step in steps]
    about = {"input": {"question": record["question"]}, "metadata": {"retriever": "v2"}}
    whole = complete(api.TraceWithFullDetails, id=trace, timestamp=START, observations=observations, **about)
    return json.loads(whole.json())


def langfuse_observation(step):
    "This API gives input and output as raw text."
    raw = {side: json.dumps(step[side]) for side in ("input", "output")}
    return complete(api.ObservationV2, **step | raw)


runs = [run for case in CASES for run in langsmith_runs(*case)]
(HERE / "langsmith.jsonl").write_text("".join(f"{run}\n" for run in runs), "utf-8")
if hasattr(api, "TraceWithFullDetails"):
    (HERE / "langfuse_traces.json").write_text(json.dumps([langfuse_trace(*case) for case in CASES]))
else:
    data = [langfuse_observation(step) for case in CASES for step in langfuse_steps(*case, uuid4().hex)]
    (HERE / "langfuse_observations.json").write_text(api.ObservationsV2Response(data=data, meta={}).json())
