"""Invented records in the files and layouts that each public set's authors publish, and a server for them."""

import gzip
import json
from contextlib import contextmanager
from types import SimpleNamespace

from local_server import local_server

QUESTION = "Which river is Tarnwick on?"
FACT = "Tarnwick stands on the Dessel."


def lines(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()


def ragtruth(training_questions=1):
    passages = f"passage 1:{FACT}\n\npassage 2:Hesby is a port.\n\n"
    tasks = [
        *[("QA", "MARCO", {"question": QUESTION, "passages": passages}, "train")] * training_questions,
        ("QA", "MARCO", {"question": QUESTION, "passages": passages}, "test"),
        ("Data2txt", "Yelp", {"name": "Orla's Glass", "business_stars": 4.0}, "test"),
        ("Summary", "CNN/DM", FACT, "test"),
    ]
    label = {"start": 4, "end": 7, "text": "Aul", "meta": "", "label_type": "Evident Conflict"}
    sources = []
    responses = []
    for number, (task, origin, content, split) in enumerate(tasks):
        source = {"source_id": str(number), "task_type": task, "source": origin}
        sources.append(source | {"source_info": content, "prompt": f"{content}\noutput:"})
        about = {"source_id": str(number), "temperature": 0.7, "split": split, "quality": "good"}
        responses.append(about | {"id": f"{number}a", "model": "one", "labels": [], "response": FACT})
        responses.append(
            about | {"id": f"{number}b", "model": "two", "labels": [label], "response": "The Aul."}
        )
    return {"dataset/source_info.jsonl": lines(*sources), "dataset/response.jsonl": lines(*responses)}


def _recorded_run(dataset, split, needless):
    helped = [f"2hop__{dataset}_{split}", f"3hop1__{dataset}_{split}"]
    right_at_once = [f"2hop__{dataset}_{split}_{number}" for number in range(needless)]
    ids = helped + right_at_once
    reasoning = json.dumps('It is by the "Aul". So the answer is: Aul.')
    chains = "".join(
        f"\n{id}\n{QUESTION} \nQ: {QUESTION}\nA: {reasoning}\nA: Aul\nQ: [EOQ]\nS: 0.0\n" for id in ids
    )

    def by_id(value):
        return json.dumps(dict.fromkeys(ids, value), indent=4).encode()

    first_answers = dict.fromkeys(helped, "Hesby") | dict.fromkeys(right_at_once, "Dessel")

    top = f"Adaptive_Rag/predictions/{split}"
    model = f"qa_llama_8b_it_{dataset}____prompt_set_1"
    run = f"{dataset}_to_{dataset}__{split}_subsampled"
    single = f"{top}/oner_{model}___bm25_retrieval_count__15___distractor_count__1"
    iterated = f"{top}/ircot_{model}___bm25_retrieval_count__6___distractor_count__1"
    return {
        f"{top}/nor_{model}/prediction__{run}_chains.txt": chains.encode(),
        f"{top}/nor_{model}/prediction__{run}.json": by_id("Aul"),
        f"{top}/nor_{model}/ground_truth__{run}.json": by_id(["Dessel"]),
        f"{single}/prediction__{run}.json": json.dumps(first_answers, indent=4).encode(),
        f"{iterated}/prediction__{run}.json": by_id("the Dessel"),
    }


def adarague(needless=0):
    "Each run has two questions that escalation helps, and `needless` more that it does not."
    files = {}
    for dataset in ("hotpotqa", "2wikimultihopqa", "musique", "nq"):
        files |= _recorded_run(dataset, "dev_500", needless) | _recorded_run(dataset, "test", needless)
    return files


def _mtrag():
    record = {
        "conversation_id": "c",
        "task_id": "c<::>1",
        "contexts": [{"document_id": "1", "text": FACT}],
        "input": [{"speaker": "user", "text": QUESTION}],
        "targets": [{"speaker": "agent", "text": FACT}],
        "answerability": ["ANSWERABLE"],
    }
    return {"mtragun-human/generation_tasks/reference.jsonl": lines(record)}


def _quotesum():
    record = {f"{field}{number}": "" for field in ("source", "title") for number in range(1, 9)}
    record |= {"qid": "q", "unique_id": "q_0", "question": QUESTION, "summary": "It is [ 2 on the Dessel ]."}
    return {"v1/dev.jsonl": lines(record | {"source1": "Hesby is a port.", "source2": FACT})}


def _wice():
    page = [FACT, *(f"House number {number} has a red door." for number in range(12))]
    record = {"label": "supported", "supporting_sentences": [[0]], "claim": FACT, "evidence": page}
    files = {}
    for split in ("dev", "test"):
        meta = {"id": f"{split}00001", "claim_title": "Tarnwick"}
        files[f"data/entailment_retrieval/claim/{split}.jsonl"] = lines(record | {"meta": meta})
    return files


def _memerag():
    unsure = "Challenging to determine"
    labelled = [["Supported", "Supported"], [unsure, "Not Supported"], ["Supported", unsure]]
    records = []
    for number, labels in enumerate(labelled):
        answer = [{"sentence": "Die Dessel.", "factuality": label, "sentence_id": 0} for label in labels]
        records.append(
            {"query_id": f"{number}#0", "query": QUESTION, "context": [{"text": FACT}], "answer": answer}
        )
    return {f"data/memerag/{language}.jsonl": lines(*records) for language in ("de", "en", "es", "fr", "hi")}


def citecheck(statements=2):
    record = {
        "query": "哪条河？",
        "answer": "有两条。是德塞尔河。",
        "statement": "是德塞尔河。",
        "method": "none",
    }
    record["quote"] = "[1] 小镇在德塞尔河边。 [2] 港口在奥尔河边。"
    content = lines(*(record | {"idx": number, "label": number % 2} for number in range(1, statements + 1)))
    return {"dataset/dev.jsonl": content, "dataset/test.jsonl": content}


def _natural_questions():
    context = {"title": "Tarnwick", "text": FACT, "hasanswer": True, "isgold": True}
    record = {"question": QUESTION, "answers": ["Dessel"], "ctxs": [context]}
    return {"qa_data/nq-open-oracle.jsonl.gz": gzip.compress(lines(record))}


@contextmanager
def published_sets(monkeypatch):
    "Serve the sets in GitHub's place. Yields `repositories`, which a test may change, and the `asked` paths."
    repositories = {
        "ParticleMedia/RAGTruth": ragtruth(),
        "s-nlp/AdaRAGUE": adarague(),
        "IBM/mt-rag-benchmark": _mtrag(),
        "google-research-datasets/QuoteSum": _quotesum(),
        "ryokamoi/wice": _wice(),
        "amazon-science/MEMERAG": _memerag(),
        "xzy-xzy/CiteCheck": citecheck(),
        "nelson-liu/lost-in-the-middle": _natural_questions(),
    }
    asked = []

    def respond(path, _):
        asked.append(path)
        _, owner, name, _commit, file = path.split("/", 4)
        content = repositories.get(f"{owner}/{name}", {}).get(file, (404, {}, b"404: Not Found"))
        return (200, {"Content-Type": "text/plain"}, content) if isinstance(content, bytes) else content

    with local_server(respond) as address:
        monkeypatch.setenv("RAG_CIRCUITS_GITHUB", address)
        monkeypatch.delenv("RAG_CIRCUITS_DATA", raising=False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        yield SimpleNamespace(repositories=repositories, asked=asked)
