import socket

import bm25s
import numpy as np
import pytest
from fake_chat import RuleChat, WordEncoder

from rag_circuits.core.errors import InputError
from rag_circuits.core.example import Example, Passage
from rag_circuits.core.text import names_in, normalise
from rag_circuits.retrieval import graph as entities
from rag_circuits.retrieval import search
from rag_circuits.retrieval.corpus import Corpus, read_corpus, recall
from rag_circuits.retrieval.graph import GraphRetriever, IterativeRetriever
from rag_circuits.retrieval.search import BM25Retriever, DenseRetriever, Embedder

pytestmark = pytest.mark.usefixtures("empty_cache")
QUESTION = "Where is the author of The Salt Orchard from?"
CHAIN = (
    Passage("A novel by the author Ines Marlow.", "The Salt Orchard", supporting=True, metadata={"hop": 0}),
    Passage("She grew up in Leeds.", "Ines Marlow (writer)", supporting=True),
)
OTHERS = (
    Passage("Where apples are grown, far from any town or road.", "Farm"),
    Passage("A grey rock.", "Flint"),
)


def retrievers(corpus):
    dense = DenseRetriever(corpus, WordEncoder())
    return dense, BM25Retriever(corpus), GraphRetriever(dense)


def test_a_corpus_keeps_no_label_and_no_order():
    corpus = Corpus([*CHAIN, *OTHERS, CHAIN[0]])
    assert len(corpus) == 4 and all(p.supporting is None and not p.metadata for p in corpus.passages)
    assert corpus.digest == Corpus([*OTHERS, *CHAIN]).digest != Corpus(CHAIN).digest


def test_the_graph_finds_the_second_hop_that_the_others_miss():
    example = Example("a", QUESTION, CHAIN)
    found = [retriever.search(QUESTION, 2) for retriever in retrievers(Corpus(CHAIN + OTHERS))]
    assert [recall(own.passages, example) for own in found] == [0.5, 0.5, 1]
    assert found[2].paths == ("The Salt Orchard -> Ines Marlow (writer)",)


def test_bm25_scores_are_the_librarys():
    corpus, model = Corpus(CHAIN + OTHERS), bm25s.BM25()
    model.index([normalise(text).split() for text in corpus.texts], show_progress=False)
    theirs = np.sort(model.get_scores(normalise(QUESTION).split()))[::-1]
    assert BM25Retriever(corpus).search(QUESTION).scores == pytest.approx(theirs[theirs > 0])
    assert not BM25Retriever(corpus).search("北辰").passages


def test_indexes_are_built_once_for_each_corpus(monkeypatch):
    before = [retriever.search(QUESTION) for retriever in retrievers(Corpus(CHAIN + OTHERS))]
    with monkeypatch.context() as patch:
        patch.setattr(bm25s, "BM25", None)
        patch.setattr(entities, "entities_in", None)
        again = retrievers(Corpus(OTHERS + CHAIN))
    assert again[0].encoder.texts == 0 and [r.search(QUESTION) for r in again] == before
    assert DenseRetriever(Corpus(CHAIN), WordEncoder()).encoder.texts == 2


def test_a_small_corpus_gives_what_it_has():
    dense, _, graph = retrievers(Corpus(["One line, with no title."]))
    assert len(dense.search("line", 5).passages) == len(graph.search("line", 5).passages) == 1
    with pytest.raises(InputError, match="at least 1"):
        graph.search("line", 0)


def test_ircot_searches_with_the_models_own_sentence():
    dense = DenseRetriever(Corpus(CHAIN + OTHERS), WordEncoder())
    chat = RuleChat(lambda request: "Ines Marlow is a writer who grew up somewhere.")
    [(first, second)] = IterativeRetriever(dense, chat, rounds=1).iterations([QUESTION], 2)
    assert second.passages[:1] == first.passages and second.passages[1].title == "Ines Marlow (writer)"


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("Who is the spouse of Ines J. Marlow?", ["Ines J Marlow"]),
        ("In 1994 I left the University of Leeds, and the US.", ["University of Leeds", "US"]),
        ("A grant went to the AI Safety Institute.", ["AI Safety Institute"]),
        ("who wrote it", []),
    ],
)
def test_names(text, names):
    assert names_in(text) == names


def test_a_users_corpus_is_a_table_or_a_folder(tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/Hesby.md").write_text("A port.\n\nOn the Aul.\n")
    (tmp_path / "docs.csv").write_text("Title;Text\nHesby;A port.\nHesby;On the Aul.\n")
    assert read_corpus(tmp_path / "docs").texts == read_corpus(tmp_path / "docs.csv").texts
    assert read_corpus(tmp_path / "docs").texts == ["Hesby: A port.", "Hesby: On the Aul."]
    (tmp_path / "docs/Hesby.md").write_bytes("A port.\r\n\r\nOn the\r\nAul.".encode("utf-16"))
    assert read_corpus(tmp_path / "docs").texts == ["Hesby: A port.", "Hesby: On the\nAul."]
    (tmp_path / "bad.jsonl").write_text('{"text": "a"}\n{"body": "b"}')
    with pytest.raises(InputError, match="line 2: no text"):
        read_corpus(tmp_path / "bad.jsonl")


def test_a_cached_encoder_loads_with_no_request_and_gives_the_librarys_vectors(monkeypatch):
    from sentence_transformers import SentenceTransformer

    texts = ["Cork lies on the Lee.", "Salt is mined in Cheshire, and shipped from Liverpool."]
    expected, tried = SentenceTransformer(Embedder().name).encode(texts, normalize_embeddings=True), []

    def no_network(*args):
        tried.append(args)
        raise OSError("the network is down")

    for name in ("connect", "send", "sendall"):
        monkeypatch.setattr(socket.socket, name, no_network)
    monkeypatch.setattr(socket, "getaddrinfo", no_network)
    search._load.cache_clear()
    assert Embedder()(texts) == pytest.approx(expected, abs=1e-5) and not tried


def test_a_damaged_index_is_built_again(empty_cache):
    before = [retriever.search(QUESTION) for retriever in retrievers(Corpus(CHAIN + OTHERS))]
    for file in filter(lambda path: path.is_file(), (empty_cache / "indexes").rglob("*")):
        file.write_bytes(file.read_bytes()[:-4] + b"oops")
    with pytest.warns(UserWarning, match="damaged"):
        assert [retriever.search(QUESTION) for retriever in retrievers(Corpus(CHAIN + OTHERS))] == before
