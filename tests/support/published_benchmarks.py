"""Invented questions in the four benchmarks' published layouts, and a stand-in for the hub."""

import gzip
import hashlib
import io
import json
from contextlib import contextmanager
from urllib.parse import urlsplit

import pandas as pd
from local_server import local_server
from published_sets import lines

QUESTIONS = 120  # so that each development split has some to hold out
COMMIT = "0" * 40


def _question(number, rivers):
    "A question of two or three steps. Every other one has a distractor that names another river twice."
    river = rivers[number % len(rivers)]
    rival = rivers[(number + 1) % len(rivers)] if number % 4 < 2 else "Aul"
    places = [f"Orla{number}", f"Tarnwick{number}", f"Hesby{number}"][: 2 + number % 2]
    steps = [(place, "home", after) for place, after in zip(places, [*places[1:], river], strict=True)]
    supporting = {place: f"The home of {place} is {after}." for place, _, after in steps}
    others = {f"Mill{number}x{each}": f"Mill{number}x{each} has a red door." for each in range(4)}
    others[f"Port{number}"] = f"Port{number} is on the {rival}, and the {rival} is wide."
    return {
        "question": f"Where does the line of homes from {places[0]} end?",
        "answer": river,
        "steps": steps,
        "supporting": supporting,
        "passages": supporting | others,
    }


def _hotpotqa(number, question):
    titles = list(question["supporting"])
    passages = question["passages"]
    return {
        "id": f"q{number}",
        "question": question["question"],
        "answer": question["answer"],
        "type": "comparison" if number % 5 == 0 else "bridge",
        "supporting_facts": {"title": titles, "sent_id": [0] * len(titles)},
        "context": {"title": list(passages), "sentences": [[text] for text in passages.values()]},
    }


def _2wiki(number, question):
    return _hotpotqa(number, question) | {"id": f"w{number}", "evidences": question["steps"]}


def _musique(number, question):
    paragraphs = [
        {"title": title, "paragraph_text": text, "is_supporting": title in question["supporting"]}
        for title, text in question["passages"].items()
    ]
    steps = [
        {"id": 10 * number + step, "question": f"{place} >> {relation}", "answer": after}
        for step, (place, relation, after) in enumerate(question["steps"])
    ]
    return {
        "id": f"{len(steps)}hop__{number}",
        "question": question["question"],
        "answer": question["answer"],
        "answerable": True,
        "paragraphs": paragraphs,
        "question_decomposition": steps,
    }


def _natural_question(_, question):
    place, _, river = question["steps"][-1]
    context = {"title": place, "text": question["passages"][place], "hasanswer": True, "isgold": True}
    return {"question": f"what is the home of {place}", "answers": [river], "ctxs": [context]}


def _records(layout, rivers):
    return [layout(number, _question(number, rivers)) for number in range(QUESTIONS)]


def _parquet(records):
    file = io.BytesIO()
    pd.DataFrame(records).to_parquet(file)
    return file.getvalue()


def natural_questions(rivers):
    "The files of Natural Questions' repository on GitHub."
    return {"qa_data/nq-open-oracle.jsonl.gz": gzip.compress(lines(*_records(_natural_question, rivers)))}


@contextmanager
def published_benchmarks(rivers):
    "Serve the other three as the Hugging Face hub does, with these names as answers. Yields the address."
    repositories = {
        "hotpotqa/hotpot_qa": (
            "distractor/validation-00000-of-00001.parquet",
            _parquet(_records(_hotpotqa, rivers)),
        ),
        "framolfese/2WikiMultihopQA": ("data/validation-0.parquet", _parquet(_records(_2wiki, rivers))),
        "dgslibisey/MuSiQue": ("musique_ans_v1.0_dev.jsonl", lines(*_records(_musique, rivers))),
    }

    def respond(address, _):
        path = urlsplit(address).path
        for name, (file, content) in repositories.items():
            digest = hashlib.sha1(content).hexdigest()
            if path == f"/datasets/{name}/resolve/{COMMIT}/{file}":
                return 200, {"X-Repo-Commit": COMMIT, "ETag": digest}, content
            if path.startswith(f"/api/datasets/{name}/tree/"):
                listing = [{"type": "file", "path": file, "size": len(content), "oid": digest}]
                return 200, {}, json.dumps(listing).encode()
            if path.startswith(f"/api/datasets/{name}"):
                about = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": file}]}
                return 200, {}, json.dumps(about).encode()
        return 404, {}, b"Not Found"

    with local_server(respond) as address:
        yield address
