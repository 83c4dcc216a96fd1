"""Run small RAG pipelines around mock models, and save the traces that the real SDKs record, with no network.

`python make_pipelines.py NAME`, for each name at the end of this file. README.md lists the packages.
"""

import gzip
import json
import os
import re
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

os.environ |= {
    "DO_NOT_TRACK": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ENABLE_ASYNC_TRACE_LOGGING": "false",
    "LANGSMITH_TRACING": "false",
    "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "span_only",
}

OUT = Path(__file__).resolve().parent / "pipelines"
TEXTS = [
    "Hesby is a port on the river Aul.",
    "Tarnwick stands on the river Dessel.",
    "Orlop cheese is made in Varn.",
]
QUESTION, ANSWER = "Which river flows through Tarnwick?", "The Dessel."
SECOND_QUESTION, SECOND_ANSWER = "Which river is Hesby on?", "The Aul."
MESSAGES = [{"role": "system", "content": "\n".join(TEXTS)}, {"role": "user", "content": QUESTION}]


def save(name, text):
    "Write a gzipped export, with this machine's paths taken out."
    for path in (sys.prefix, sys.base_prefix, str(OUT.parent), str(Path.cwd())):
        text = re.sub(r"\\?/".join(map(re.escape, path.split("/"))), "", text)
    text = re.sub(r"""(mlflow\.user\\*["']+: ?\\*["']+)\w+""", r"\1user", text)
    (OUT / f"{name}.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


@contextmanager
def recorded(name):
    "A tracer provider whose spans are saved as OTLP JSON, and as the console exporter prints them."
    from google.protobuf.json_format import MessageToJson
    from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    provider, kept = TracerProvider(resource=Resource({"service.name": "rag"})), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(kept))
    yield provider
    spans = kept.get_finished_spans()
    save(f"{name}_otlp.json", MessageToJson(encode_spans(spans), indent=None))
    if name.startswith("genai"):
        save(f"{name}_console.json", "".join(map(ConsoleSpanExporter().formatter, spans)))


def langchain_pipelines():
    "Each pipeline's name, and a function that runs it with a config."
    from langchain.agents import create_agent
    from langchain_classic.retrievers import (
        ContextualCompressionRetriever,
        EnsembleRetriever,
        MultiQueryRetriever,
    )
    from langchain_classic.retrievers.document_compressors import LLMChainFilter
    from langchain_core.documents import Document
    from langchain_core.language_models import FakeListChatModel, FakeMessagesListChatModel
    from langchain_core.messages import AIMessage
    from langchain_core.output_parsers import StrOutputParser
    from langchain_core.prompts import ChatPromptTemplate
    from langchain_core.retrievers import BaseRetriever
    from langchain_core.runnables import RunnableLambda, RunnablePassthrough
    from langchain_core.tools import tool
    from langgraph.graph import START, StateGraph

    def documents(texts):
        return [Document(text, metadata={"source": f"doc{TEXTS.index(text)}.md"}) for text in texts]

    class Fixed(BaseRetriever):
        texts: list[str] = TEXTS

        def _get_relevant_documents(self, query):
            return documents(self.texts[:2] if "Hesby" in query else self.texts)

    class Reader(FakeListChatModel):
        def _call(self, messages, *args, **kwargs):
            return SECOND_ANSWER if "Hesby" in messages[-1].content else ANSWER

    class Broken(FakeListChatModel):
        def _call(self, *args, **kwargs):
            raise TimeoutError("rate limit")

    class Agent(FakeMessagesListChatModel):
        def bind_tools(self, tools, **kwargs):
            return self

    def says(*texts):
        return FakeListChatModel(responses=list(texts))

    def joined(found):
        return "\n\n".join(document.page_content for document in found)

    def rag(retriever, model):
        prompt = ChatPromptTemplate([("system", "Answer from this:\n{context}"), ("user", "{question}")])
        return (
            {"context": retriever | joined, "question": RunnablePassthrough()}
            | prompt
            | model
            | StrOutputParser()
        )

    @tool(response_format="content_and_artifact")
    def look_up(query: str):
        "Search the gazetteer."
        return joined(found := documents(TEXTS)), found

    def agent(config):
        call = {"name": "look_up", "args": {"query": "Tarnwick"}, "id": "c1"}
        blocks = [{"type": "thinking", "thinking": "The second note."}, {"type": "text", "text": ANSWER}]
        model = Agent(responses=[AIMessage("Let me look.", tool_calls=[call]), AIMessage(blocks)])
        create_agent(model, [look_up]).invoke({"messages": [("user", QUESTION)]}, config)

    def corrective(config):
        def ask(reply, prompt):
            return says(reply).invoke(prompt).content

        steps = {
            "first": lambda s: s | {"documents": Fixed(texts=TEXTS[2:]).invoke(s["question"])},
            "sift": lambda s: s | {"ok": ask("no", f"{joined(s['documents'])}\nUseful for: {s['question']}")},
            "again": lambda s: (
                s | {"documents": Fixed(texts=TEXTS[:2]).invoke(ask("Tarnwick river", s["question"]))}
            ),
            "write": lambda s: s | {"generation": ask(ANSWER, f"{joined(s['documents'])}\n{s['question']}")},
            "review": lambda s: (
                s | {"ok": ask("It holds up.", f"{joined(s['documents'])}\n{s['generation']}")}
            ),
        }
        StateGraph(dict).add_sequence(steps.items()).add_edge(START, "first").compile().invoke(
            {"question": QUESTION}, config
        )

    def asked(retriever, model):
        return lambda config: rag(retriever, model).invoke(QUESTION, config)

    filtered = LLMChainFilter.from_llm(says("NO", "YES", "NO"))
    both = RunnableLambda(lambda questions: rag(Fixed(), Reader(responses=[])).batch(questions))
    return {
        "agent": agent,
        "corrective": corrective,
        "compression": asked(
            ContextualCompressionRetriever(base_compressor=filtered, base_retriever=Fixed()), says(ANSWER)
        ),
        "ensemble": asked(
            EnsembleRetriever(retrievers=[Fixed(texts=TEXTS[:2]), Fixed(texts=TEXTS[1:])]), says(ANSWER)
        ),
        "multi_query": asked(
            MultiQueryRetriever.from_llm(Fixed(), says("Tarnwick river\nTarnwick water")), says(ANSWER)
        ),
        "fallback": asked(Fixed(), Broken(responses=[]).with_fallbacks([says(ANSWER)])),
        "stream": lambda config: list(rag(Fixed(), says(ANSWER)).stream(QUESTION, config)),
        "batch": lambda config: both.invoke([QUESTION, SECOND_QUESTION], config),
    }


def langsmith():
    from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
    from langsmith._internal._serde import dumps_json
    from langsmith.schemas import Run

    def flattened(run):
        names = (
            "id name run_type start_time end_time inputs outputs error trace_id parent_run_id dotted_order"
        )
        fields = json.loads(dumps_json({name: getattr(run, name) for name in names.split()}))
        yield Run(**fields | {"run_type": run.run_type.replace("chat_model", "llm")}).model_dump_json() + "\n"
        for child in run.child_runs:
            yield from flattened(child)

    collector = RunCollectorCallbackHandler()
    collector._schema_format = "original+chat"  # as the tracer that sends runs to LangSmith has it
    for run in langchain_pipelines().values():
        run({"callbacks": [collector]})
    save(
        "langchain_langsmith.jsonl", "".join(line for run in collector.traced_runs for line in flattened(run))
    )


def llamaindex_pipelines():
    from llama_index.core import Settings
    from llama_index.core.llms import CompletionResponse, CustomLLM, LLMMetadata
    from llama_index.core.llms.callbacks import llm_completion_callback
    from llama_index.core.query_engine import RetrieverQueryEngine
    from llama_index.core.retrievers import BaseRetriever
    from llama_index.core.schema import NodeWithScore, TextNode

    class Fixed(BaseRetriever):
        def _retrieve(self, query_bundle):
            return [
                NodeWithScore(node=TextNode(text=text, id_=f"doc{n}.md"), score=0.5)
                for n, text in enumerate(TEXTS)
            ]

    class Reader(CustomLLM):
        @property
        def metadata(self):
            return LLMMetadata(model_name="mock")

        @llm_completion_callback()
        def complete(self, prompt, formatted=False, **kwargs):
            return CompletionResponse(text=ANSWER if "Dessel" in prompt else "The notes do not say.")

        @llm_completion_callback()
        def stream_complete(self, prompt, formatted=False, **kwargs):
            yield CompletionResponse(text=ANSWER[:4], delta=ANSWER[:4])
            yield CompletionResponse(text=ANSWER, delta=ANSWER[4:])

    Settings.tokenizer, Settings.llm = str.split, Reader()
    for options in ({}, {"response_mode": "refine"}, {"streaming": True}):
        str(RetrieverQueryEngine.from_args(Fixed(), **options).query(QUESTION))


def openai_client():
    "A client whose requests are answered in this process."
    import httpx2 as httpx
    from openai import OpenAI

    def reply(request):
        about = {"id": "c", "created": 1, "model": "mock"}
        if request.url.path.endswith("responses"):
            thought = {
                "type": "reasoning",
                "id": "r",
                "summary": [{"type": "summary_text", "text": "Note two."}],
            }
            text = {"type": "output_text", "text": ANSWER, "annotations": []}
            said = {
                "type": "message",
                "id": "m",
                "role": "assistant",
                "status": "completed",
                "content": [text],
            }
            return httpx.Response(200, json=about | {"object": "response", "output": [thought, said]})
        if json.loads(request.content).get("stream"):
            deltas = [{"role": "assistant", "content": ANSWER[:4]}, {"content": ANSWER[4:]}]
            chunks = [
                about | {"object": "chat.completion.chunk", "choices": [{"index": 0, "delta": d}]}
                for d in deltas
            ]
            body = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"
            return httpx.Response(200, text=body, headers={"content-type": "text/event-stream"})
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": ANSWER}}
        return httpx.Response(200, json=about | {"object": "chat.completion", "choices": [choice]})

    transport = httpx.MockTransport(reply)
    return OpenAI(
        api_key="none", base_url="http://127.0.0.1/v1", http_client=httpx.Client(transport=transport)
    )


def openai_calls():
    client = openai_client()

    def streamed():
        chunks = client.chat.completions.create(model="mock", messages=MESSAGES, stream=True)
        return "".join(chunk.choices[0].delta.content for chunk in chunks)

    return [
        lambda: client.chat.completions.create(model="mock", messages=MESSAGES).choices[0].message.content,
        lambda: (
            client.responses.create(
                model="mock", instructions=MESSAGES[0]["content"], input=QUESTION
            ).output_text
        ),
        streamed,
    ]


def openinference():
    from openinference.instrumentation.langchain import LangChainInstrumentor
    from openinference.instrumentation.llama_index import LlamaIndexInstrumentor

    with recorded("langchain") as provider:
        LangChainInstrumentor().instrument(tracer_provider=provider)
        for run in langchain_pipelines().values():
            run({})
    with recorded("llamaindex") as provider:
        LlamaIndexInstrumentor().instrument(tracer_provider=provider)
        llamaindex_pipelines()


def retrieve(provider):
    "A retrieval span, with the attributes that OpenTelemetry's GenAI utilities write."
    from opentelemetry.util.genai.handler import TelemetryHandler

    with TelemetryHandler(tracer_provider=provider).retrieval() as retrieval:
        retrieval.query_text = QUESTION
        retrieval.documents = [{"id": f"doc{n}.md", "score": 0.5, "content": t} for n, t in enumerate(TEXTS)]


def instrumented_calls(provider, **options):
    from opentelemetry.instrumentation.openai import OpenAIInstrumentor

    instrumentor = OpenAIInstrumentor(use_legacy_attributes=False) if options else OpenAIInstrumentor()
    instrumentor.instrument(tracer_provider=provider, **options)
    for generate in openai_calls()[::2]:
        with provider.get_tracer("rag").start_as_current_span("rag"):
            retrieve(provider)
            generate()


def genai():
    from opentelemetry.util.genai.handler import TelemetryHandler
    from opentelemetry.util.genai.types import InputMessage, OutputMessage, ReasoningPart, TextPart

    with recorded("genai") as provider:
        handler = TelemetryHandler(tracer_provider=provider)
        with handler.workflow("rag") as workflow:
            workflow.input_messages = [InputMessage("user", [TextPart(QUESTION)])]
            retrieve(provider)
            for asked, said in [(QUESTION, ANSWER), (f"Is this supported? {ANSWER}", '{"supported": true}')]:
                with handler.inference("mock", request_model="mock") as call:
                    call.system_instruction = [TextPart(MESSAGES[0]["content"])]
                    call.input_messages = [InputMessage("user", [TextPart(asked)])]
                    parts = [ReasoningPart("Note two."), TextPart(said)]
                    call.output_messages = [OutputMessage("assistant", parts)]
            workflow.output_messages = [OutputMessage("assistant", [TextPart(ANSWER)])]
        instrumented_calls(provider)


def genai_numbered():
    "Needs opentelemetry-instrumentation-openai 0.40, which writes `gen_ai.prompt.0.content`."
    with recorded("numbered") as provider:
        instrumented_calls(provider)


def genai_events():
    "The messages are log records, in the same file as their spans."
    from google.protobuf.json_format import MessageToJson
    from opentelemetry.exporter.otlp.proto.common._log_encoder import encode_logs
    from opentelemetry.sdk._logs import LoggerProvider
    from opentelemetry.sdk._logs.export import InMemoryLogRecordExporter, SimpleLogRecordProcessor
    from opentelemetry.sdk.resources import Resource

    logger, kept = LoggerProvider(resource=Resource({"service.name": "rag"})), InMemoryLogRecordExporter()
    logger.add_log_record_processor(SimpleLogRecordProcessor(kept))
    with recorded("genai_events") as provider:
        instrumented_calls(provider, logger_provider=logger)
    logs = kept.get_finished_logs()
    for form, more in [
        ("otlp", [MessageToJson(encode_logs(logs), indent=None)]),
        ("console", [r.to_json() for r in logs]),
    ]:
        spans = gzip.decompress((OUT / f"genai_events_{form}.json.gz").read_bytes()).decode()
        save(f"genai_events_{form}.json", "\n".join([spans.strip(), *more]) + "\n")


def mlflow_traces():
    import mlflow
    from mlflow.entities import Document

    def traces(name):
        found = mlflow.search_traces(
            locations=[mlflow.get_experiment_by_name(name).experiment_id], return_type="list"
        )
        return "".join(trace.to_json() + "\n" for trace in reversed(found))

    @mlflow.trace(span_type="RETRIEVER")
    def find(query):
        return [Document(text, {"doc_uri": f"doc{n}.md"}, f"doc{n}.md") for n, text in enumerate(TEXTS)]

    with TemporaryDirectory() as folder:
        os.chdir(folder)
        mlflow.set_tracking_uri(f"sqlite:///{folder}/mlflow.db")
        mlflow.set_experiment("openai")
        mlflow.openai.autolog()
        for generate in openai_calls():
            with mlflow.start_span("rag") as span:
                span.set_inputs({"question": QUESTION})
                find(QUESTION)
                span.set_outputs(generate())
        save("openai_mlflow.jsonl", traces("openai"))
        table = mlflow.search_traces()
        save("openai_mlflow_table.csv", table.to_csv(index=False))
        save("openai_mlflow_table.json", table.to_json(orient="records", default_handler=str))
        mlflow.set_experiment("langchain")
        mlflow.langchain.autolog()
        for run in langchain_pipelines().values():
            run({})
        save("langchain_mlflow.jsonl", traces("langchain"))
        mlflow.set_experiment("llamaindex")
        mlflow.llama_index.autolog()
        llamaindex_pipelines()
        save("llamaindex_mlflow.jsonl", traces("llamaindex"))


if __name__ == "__main__":  # one in each process, since an instrumentation patches its library for good
    makers = [langsmith, openinference, genai, genai_numbered, genai_events, mlflow_traces]
    {make.__name__: make for make in makers}[sys.argv[1]]()
