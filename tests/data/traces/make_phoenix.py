"""Send spans to a Phoenix server on loopback, and save its exports. Needs `pip install arize-phoenix`."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from google.protobuf.json_format import MessageToJson
from openinference.instrumentation import get_llm_attributes, get_retriever_attributes
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from phoenix.client import Client

HERE, URL = Path(__file__).parent, "http://127.0.0.1:6006"
RECORDS = [json.loads(line) for line in (HERE.parent / "logs/plain.jsonl").read_text("utf-8").splitlines()]


def record_spans():
    provider, kept = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(kept))

    def span(kind, attributes):
        attributes = {"openinference.span.kind": kind, **attributes}
        return provider.get_tracer("rag").start_as_current_span(kind.lower(), attributes=attributes)

    for record, missing in [*((r, "") for r in RECORDS), (RECORDS[0], "LLM"), (RECORDS[1], "RETRIEVER")]:
        asked, texts = {"input.value": record["question"]}, record["passages"]
        documents = [{"id": f"doc{n}.md", "content": text, "score": 0.9} for n, text in enumerate(texts)]
        sent = [
            {"role": "system", "content": "Answer from this:\n" + "\n\n".join(texts)},
            {"role": "user", "content": record["question"]},
        ]
        back = [{"role": "assistant", "content": record["answer"]}]
        steps = {
            "RETRIEVER": asked | get_retriever_attributes(documents=documents),
            "LLM": get_llm_attributes(model_name="big-model", input_messages=sent, output_messages=back),
        }
        with span("CHAIN", asked | {"metadata": json.dumps({"retriever": "v2"})}):
            for kind in (kind for kind in steps if kind != missing):
                with span(kind, steps[kind]):
                    pass
    return kept.get_finished_spans()


def wait_for(fetch):
    for _ in range(300):
        with suppress(Exception):
            if fetch():
                return
        time.sleep(1)
    raise SystemExit("Phoenix did not answer")


with TemporaryDirectory() as folder:
    quiet = {"PHOENIX_TELEMETRY_ENABLED": "false", "PHOENIX_ALLOW_EXTERNAL_RESOURCES": "false"}
    env = os.environ | quiet | {"PHOENIX_HOST": "127.0.0.1", "PHOENIX_WORKING_DIR": folder}
    with subprocess.Popen([sys.executable, "-m", "phoenix.server.main", "serve"], env=env) as server:
        try:
            client, spans = Client(base_url=URL), record_spans()
            wait_for(client.projects.list)
            OTLPSpanExporter(f"{URL}/v1/traces").export(spans)
            wait_for(lambda: len(client.spans.get_spans(project_identifier="default")) == len(spans))
            found = client.spans.get_spans(project_identifier="default")
            table = client.spans.get_spans_dataframe(project_identifier="default")
        finally:
            server.terminate()
(HERE / "phoenix_spans.json").write_text(json.dumps(found))
table.to_json(HERE / "phoenix_table.jsonl", orient="records", lines=True, date_format="iso", date_unit="us")
table.to_csv(HERE / "phoenix_table.csv", index=False)
table.to_parquet(HERE / "phoenix_table.parquet", index=False)
(HERE / "otlp.json").write_text(MessageToJson(encode_spans(spans), indent=None))
