"""A toy retriever over an invented shop's handbook. It prints a log, one record for each question."""

import argparse
import json
from pathlib import Path

from rag_circuits.retrieval.corpus import Corpus, read_corpus
from rag_circuits.retrieval.search import BM25Retriever

HERE = Path(__file__).parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version", help="a name for this retriever, written to each record")
    parser.add_argument("--passages", type=int, default=2)
    parser.add_argument("--without", metavar="FILE", help="a document to leave out of the index")
    args = parser.parse_args()
    indexed = [p for p in read_corpus(HERE / "handbook").passages if p.source != args.without]
    retriever = BM25Retriever(Corpus(indexed))
    for line in (HERE / "questions.jsonl").read_text(encoding="utf-8").splitlines():
        record = json.loads(line)
        found = retriever.search(record["question"], args.passages).passages
        passages = [{"text": passage.text, "source": passage.source} for passage in found]
        print(json.dumps(record | {"passages": passages, "retriever": args.version}))


if __name__ == "__main__":
    main()
