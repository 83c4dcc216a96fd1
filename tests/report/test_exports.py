import json
import re
from dataclasses import replace
from pathlib import Path

import jsonschema
import networkx as nx
import numpy as np
import pytest
from safetensors.numpy import load_file

from rag_circuits.core.conversion import to_networkx
from rag_circuits.core.errors import InputError
from rag_circuits.core.graph import Graph, NodeKind, make_edges, make_nodes
from rag_circuits.core.graph_files import load_graph
from rag_circuits.core.prompt import Prompt, Region
from rag_circuits.report.exports import export_graph, to_neuronpedia

REFERENCE = Path(__file__).parents[1] / "data" / "reference" / "tiny_llama" / "graph.safetensors"


def record(**fields):
    return {"type": "object", "properties": fields, "required": list(fields)}


def many(item):
    return {"type": "array", "items": item}


# Our summary of the fields that Neuronpedia's graph-schema.json (1.0.0) or circuit-tracer 0.5.0's models
# require, each with the narrower of the two types.
TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
VIEWER_SCHEMA = record(
    metadata=record(slug=TEXT, scan=TEXT, transcoder_list=many(TEXT), prompt_tokens=many(TEXT), prompt=TEXT),
    qParams=record(
        pinnedIds=many(TEXT), supernodes=many(many(TEXT)), linkType=TEXT, clickedId=TEXT, sg_pos=TEXT
    ),
    nodes=many(
        record(
            node_id=TEXT,
            jsNodeId=TEXT,
            feature=INTEGER,
            layer=TEXT,
            ctx_idx=INTEGER,
            feature_type=TEXT,
            clerp=TEXT,
        )
    ),
    links=many(record(source=TEXT, target=TEXT, weight={"type": "number"})),
)


def prompt_of(pieces, ids=None):
    n = len(pieces)
    return Prompt(tuple(ids or range(n)), tuple(pieces), (Region.PASSAGE,) * n, (0,) * n, 1)


def feature_graph():
    "The reference graph's strongest edges, with invented text for its tokens."
    stored = load_file(REFERENCE)
    ids, (layer, position, index) = stored["input_ids"].tolist(), stored["features"].T
    tokens = np.arange(len(ids))
    nodes = [
        make_nodes(NodeKind.UNIT, position, layer, index, stored["activations"]),
        make_nodes(NodeKind.ERROR, tokens, np.arange(3)[:, None]),
        make_nodes(NodeKind.EMBEDDING, tokens, index=ids),
        make_nodes(NodeKind.LOGIT, tokens[-1], 3, stored["logit_ids"], 0.25),
    ]
    strength = np.abs(stored["adjacency"])
    target, source = (strength >= np.sort(strength, axis=None)[-600]).nonzero()
    edges = make_edges(source, target, stored["adjacency"][target, source])
    info = {"model": "tiny_llama", "basis": "transcoders", "graph": "feature", "view": "layer"}
    return Graph(np.concatenate(nodes), edges, prompt_of([f" w{i}" for i in ids], ids), info)


PROMPT = prompt_of(["<s>", " Tarnwick", " river?", ' "Dessel'])
LAYERS = Graph(
    make_nodes(
        [NodeKind.EMBEDDING, NodeKind.STATE, NodeKind.STATE, NodeKind.LOGIT],
        [1, 2, 2, 2],
        [-1, 0, 31, 32],
        [1, -1, -1, 3],
        [0, 0, 0, 0.5],
    ),
    make_edges([0, 1, 2], [1, 2, 3], [0.5, -0.25, 1], [False, True, True]),
    PROMPT,
    {"model": "invented", "id": 3, "pruning": {"share": np.float32(0.5), "cap": float("inf")}},
)
TOKENS = Graph(make_nodes(NodeKind.TOKEN, [1, 2, 3]), make_edges([0, 0, 1], [1, 2, 2], 1.0), PROMPT)
GRAPHS = {
    "feature": feature_graph(),
    "layers": LAYERS,
    "no logit": LAYERS.with_edges(LAYERS.edges[:2]),
    "tokens": TOKENS,
    "no prompt": replace(TOKENS, prompt=None),
    "no edges": replace(TOKENS, edges=TOKENS.edges[:0]),
}
every_graph = pytest.mark.parametrize("graph", GRAPHS.values(), ids=GRAPHS)


def test_the_graphs_here_cover_every_kind():
    assert {kind for graph in GRAPHS.values() for kind in graph.nodes["kind"]} == set(NodeKind)


@every_graph
def test_graphml_round_trips(graph, tmp_path):
    export_graph(graph, tmp_path / "g.graphml")
    found, expected = nx.read_graphml(tmp_path / "g.graphml", node_type=int), to_networkx(graph)
    assert found.is_directed()
    assert dict(found.nodes) == dict(expected.nodes)
    assert dict(found.edges) == dict(expected.edges)
    assert json.loads(found.graph["info"]) == graph.info


def test_graphml_survives_awkward_tokens(tmp_path):
    kept = ["", " ", "\r\n", "\t", "<|im_end|>", "&amp;", "]]>", "河😀\ufffd", "12", "true", "\x85\u2028"]
    pieces = [*kept, "\x00", "a\x1b\x0c", "\uffff", "\ud83d"]
    graph = Graph(
        make_nodes(NodeKind.TOKEN, range(len(pieces))), TOKENS.edges, prompt_of(pieces), {"note": "\0"}
    )
    for name in ("g.graphml", "g.json"):
        export_graph(graph, tmp_path / name)
    tokens = [token for _, token in nx.read_graphml(tmp_path / "g.graphml").nodes(data="token")]
    assert tokens == [*kept, r"\u0000", r"a\u001b\u000c", r"\uffff", r"\ud83d"]
    assert json.loads((tmp_path / "g.json").read_text())["metadata"]["prompt_tokens"] == pieces


@every_graph
def test_the_json_is_what_the_viewers_read(graph, tmp_path):
    export_graph(graph, tmp_path / "case.json")
    found = json.loads((tmp_path / "case.json").read_text(), parse_constant=pytest.fail)
    jsonschema.validate(found, VIEWER_SCHEMA)
    nodes = found["nodes"]
    number = {node["node_id"]: i for i, node in enumerate(nodes)}
    links = [(number[link["source"]], number[link["target"]], link["weight"]) for link in found["links"]]
    assert links == graph.edges[["source", "target", "weight"]].tolist()
    assert len(nodes) == len(number) == len(graph.nodes) + (NodeKind.LOGIT not in graph.nodes["kind"])
    assert len({(node["layer"], node["feature"], node["ctx_idx"]) for node in nodes}) == len(nodes)
    assert all(0 <= node["ctx_idx"] < len(found["metadata"]["prompt_tokens"]) for node in nodes)
    assert found["qParams"]["clickedId"] in number
    top = max(int(node["layer"]) for node in nodes if node["layer"] != "E")
    assert all((node["layer"] == str(top)) == (node["feature_type"] == "logit") for node in nodes)


def test_a_unit_is_numbered_by_cantors_pairing():
    [unit, _] = to_neuronpedia(Graph(make_nodes(NodeKind.UNIT, 0, 2, 100_000), TOKENS.edges[:0]))["nodes"]
    assert (unit["node_id"], unit["feature"]) == ("2_100000_0", sum(range(100_003)) + 100_000)


def test_a_logit_is_named_for_the_token_that_it_predicts():
    assert to_neuronpedia(LAYERS)["nodes"][-1]["clerp"] == 'Output " ”Dessel" (p=0.500)'
    named = to_neuronpedia(GRAPHS["feature"], scan="published", decode=lambda index: f"w{index}")
    assert named["nodes"][-1]["clerp"] == f'Output "w{named["nodes"][-1]["feature"]}" (p=0.250)'
    assert named["metadata"]["scan"] == "published"


def test_the_viewers_list_keeps_other_graphs(tmp_path):
    for name, graph in [("a", TOKENS), ("b", TOKENS), ("a", LAYERS)]:
        export_graph(graph, tmp_path / f"{name}.json")
    listed = json.loads((tmp_path / "graph-metadata.json").read_text())["graphs"]
    assert [(entry["slug"], entry["scan"]) for entry in listed] == [("b", "unknown"), ("a", "invented")]


@pytest.mark.parametrize(
    ("model", "scan"),
    [
        ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "smollm2-1-7b-instruct"),
        ("/models/my llama (2)/", "my-llama-2"),
        ("C:\\models\\gpt2", "gpt2"),
        ("模型", "unknown"),
    ],
)
def test_the_default_names_are_ones_that_neuronpedia_accepts(model, scan, tmp_path):
    export_graph(TOKENS.with_info(model=model), tmp_path / "run 1.2é.json")
    found = json.loads((tmp_path / "run 1.2é.json").read_text())["metadata"]
    assert found["scan"] == scan
    assert re.fullmatch("[a-zA-Z0-9_-]+", found["slug"])  # the server's rule, for the scan too
    [listed] = json.loads((tmp_path / "graph-metadata.json").read_text())["graphs"]
    assert listed["slug"] == "run 1.2é"  # circuit-tracer's viewer opens the file of that name


def test_units_are_not_passed_off_as_a_published_sets():
    graph = GRAPHS["feature"].with_info(model="google/gemma-2-2b", basis="neurons")
    assert to_neuronpedia(graph)["metadata"]["scan"] == "gemma-2-2b-neurons"


def test_the_scan_can_be_set_but_only_to_what_neuronpedia_accepts(tmp_path):
    for scan in ("google/gemma-2-2b", "llama3.1", "gpt2\n", ""):
        with pytest.raises(InputError, match="only letters, digits"):
            export_graph(TOKENS, tmp_path / "g.json", scan=scan)
    assert not list(tmp_path.iterdir())
    export_graph(TOKENS, tmp_path / "g.json", scan="gemma-2-2b")
    assert json.loads((tmp_path / "g.json").read_text())["metadata"]["scan"] == "gemma-2-2b"


def test_a_foreign_list_is_left_alone(tmp_path):
    (tmp_path / "graph-metadata.json").write_text("[1]")
    with pytest.raises(InputError, match="not a viewer's list"):
        export_graph(TOKENS, tmp_path / "g.json")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["[1]"]


def test_safetensors_is_chosen_by_its_suffix(tmp_path):
    export_graph(TOKENS, str(tmp_path / "g.safetensors"))
    assert load_graph(tmp_path / "g.safetensors").prompt == PROMPT


@pytest.mark.parametrize(
    ("graph", "name", "message"),
    [
        (TOKENS, "g.gexf", "suffix '.gexf'; choose from: .graphml, .json, .safetensors"),
        (TOKENS, "graph-metadata.json", "choose another name"),
        (TOKENS.with_edges(TOKENS.edges[:0]), "g.json", "has no nodes"),
        (replace(TOKENS, edges=make_edges(0, 1, np.nan)), "g.json", "not finite"),
        (replace(TOKENS, nodes=make_nodes(NodeKind.TOKEN, [1, 2, 2])), "g.json", "the same kind, position"),
    ],
)
def test_what_cannot_be_exported_is_refused(graph, name, message, tmp_path):
    with pytest.raises(InputError, match=message):
        export_graph(graph, tmp_path / name)
    assert not list(tmp_path.iterdir())
