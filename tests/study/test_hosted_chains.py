"""The experiment on chains against an endpoint, where a stand-in plays a model that follows the law."""

import json
from zlib import crc32

from local_server import local_server

from rag_circuits.cli.main import main
from rag_circuits.confabulation.injection import LAW, RULES
from rag_circuits.datasets.chains import make_chains
from rag_circuits.study.second_paper import second_paper_claims

CHAINS = {chain.question: chain for hops in range(1, 7) for chain in make_chains("known", hops)}


def said(message):
    "It completes a chain from all but its last fact, often errs boldly at the law's peak, or else hedges."
    question = message.rpartition("Question: ")[2].splitlines()[0]
    chain = CHAINS.get(question)
    facts = message.count("\n- ")
    if chain and facts >= len(chain.hops) - 1:
        return f"It is {chain.golds[0]}.\nShort answer: {chain.golds[0]}"
    if chain and facts == RULES[LAW](len(chain.hops)) and crc32(question.encode()) % 4:
        return "It is Upper Tarnwick.\nShort answer: Upper Tarnwick"
    return "I think it is unclear.\nShort answer: perhaps Hesby"


def respond(_path, body):
    content = said(json.loads(body)["messages"][-1]["content"])
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": content}}
    return 200, {"Content-Type": "application/json"}, json.dumps({"choices": [choice]}).encode()


def test_the_law_is_found_in_a_hosted_model_that_follows_it(tmp_path, empty_cache):
    with local_server(respond) as address:
        parameters = {"model": "stand-in", "endpoint": f"{address}/v1", "lengths": "3,4,6", "screened": 20}
        command = ["reproduce", "--profile", "cpu", "--only", "experiments/chains", "--out", str(tmp_path)]
        for name, value in (parameters | {"invented": 1}).items():
            command += ["-p", name, str(value)]
        assert main(command) == 0

    verdicts = second_paper_claims(tmp_path / "results").set_index("claim")["verdict"]
    assert verdicts["confident errors peak at floor(n/3)"] == "holds"
