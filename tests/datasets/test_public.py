"""The public sets, downloaded from a stand-in that has their authors' layouts."""

import pytest
from published_sets import FACT, QUESTION, lines, published_sets

from rag_circuits.core.errors import InputError
from rag_circuits.datasets.benchmarks import load_benchmark
from rag_circuits.datasets.labelled import load_ragtruth
from rag_circuits.datasets.public import records_of
from rag_circuits.datasets.transfer import load_cited, load_mtrag


@pytest.fixture
def github(monkeypatch, empty_cache):
    with published_sets(monkeypatch) as stand_in:
        yield stand_in


def test_ragtruth_is_joined_and_split_from_one_download(github):
    wanted = [("qa", "train"), ("qa", "test"), ("data2txt", "test"), ("summary", "test")]
    for group, (task, split) in enumerate(wanted):
        right, wrong = load_ragtruth(task, split)
        assert (right.id, right.metadata["spans"]) == (f"{group}-one", [])
        assert wrong.metadata["spans"] == [{"start": 4, "end": 7, "kind": "contradicted"}]
    assert [passage.text for passage in load_ragtruth()[0].passages] == [FACT, "Hesby is a port."]
    assert len(github.asked) == 2


def test_the_recorded_answers_are_joined_by_question(github):
    records = records_of("replay_llama31_8b")
    assert len({(record["dataset"], record["split"], record["id"]) for record in records}) == 16
    assert records[-1] == {
        "dataset": "nq",
        "split": "test",
        "id": "3hop1__nq_test",
        "question": f"{QUESTION} ",
        "gold": ["Dessel"],
        "no_retrieval": "Aul",
        "no_retrieval_reasoning": r'"It is by the \"Aul\". So the answer is: Aul."',
        "single_step": "Hesby",
        "ircot": "the Dessel",
    }


def test_sets_that_need_no_conversion_load(github):
    assert [example.metadata["answerability"] for example in load_mtrag()] == ["answerable"]
    assert [example.answer for example in load_cited("quotesum")] == ["It is on the Dessel."]
    assert {example.id for example in load_cited("wice")} == {"dev00001", "test00001"}
    assert [example.gold for example in load_benchmark("nq")] == ["Dessel"]


def test_a_memerag_answer_that_people_could_not_label_is_left_out(github):
    records = records_of("memerag")
    assert [(record["id"], record["bad"]) for record in records[:2]] == [("de-0#0", False), ("de-1#0", True)]
    assert [record["lang"] for record in records[::2]] == ["de", "es", "fr", "hi"]
    assert records[0]["answer"] == "Die Dessel. Die Dessel."


def test_a_citecheck_statement_is_bad_where_its_label_is_0(github):
    records = records_of("citecheck_zh")
    labels = {record["id"]: record["bad"] for record in records}
    assert labels == {"dev-1": False, "dev-2": True, "test-1": False, "test-2": True}
    assert records[0]["answer"] == "是德塞尔河。"
    assert records[0]["passages"][0].startswith("小镇")


@pytest.mark.parametrize("file", ["wice_claims.jsonl", "labelled/wice_claims.jsonl"])
def test_a_folder_serves_what_it_holds_and_the_rest_is_downloaded(github, tmp_path, monkeypatch, file):
    (tmp_path / "labelled").mkdir()
    (tmp_path / file).write_bytes(lines({"claim": "mine"}))
    monkeypatch.setenv("RAG_CIRCUITS_DATA", str(tmp_path))
    assert records_of("wice_claims") == [{"claim": "mine"}]
    assert not github.asked
    assert len(load_mtrag()) == len(load_benchmark("nq")) == 1


def test_ragtruths_own_files_are_read_from_a_folder(github, tmp_path):
    for name, content in github.repositories["ParticleMedia/RAGTruth"].items():
        (tmp_path / name.removeprefix("dataset/")).write_bytes(content)
    assert len(load_ragtruth("summary", "test", tmp_path)) == 2
    assert not github.asked


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((404, {}, b""), "status 404"),
        ((200, {"Content-Length": 999}, b'{"qid": '), "complete message body"),
        ((200, {"Content-Type": "text/html; charset=utf-8"}, b"<p>Sign in"), "a web page"),
    ],
)
def test_a_failed_download_is_named_and_not_kept(github, reply, cause):
    files = github.repositories["google-research-datasets/QuoteSum"]
    whole = files["v1/dev.jsonl"]
    files["v1/dev.jsonl"] = reply
    with pytest.raises(InputError, match=rf"\Acan't download quotesum_dev .*{cause}.*RAG_CIRCUITS_DATA.*\Z"):
        records_of("quotesum_dev")
    files["v1/dev.jsonl"] = whole
    assert len(records_of("quotesum_dev")) == 1


def test_offline_only_the_cache_is_read(github, monkeypatch):
    before = load_mtrag()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert load_mtrag() == before
    with pytest.raises(InputError, match="HF_HUB_OFFLINE is set"):
        records_of("memerag")
    assert len(github.asked) == 1


def test_files_in_another_layout_are_refused(github):
    github.repositories["xzy-xzy/CiteCheck"]["dataset/test.jsonl"] = lines({"question": "?"})
    with pytest.raises(InputError, match=r"citecheck_zh .* not in its layout.*'query'"):
        records_of("citecheck_zh")
