import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from rag_circuits.core.conversion import to_networkx
from rag_circuits.core.errors import InputError
from rag_circuits.core.graph import Graph, NodeKind, make_edges, make_nodes
from rag_circuits.core.graph_files import load_graph, save_graph
from rag_circuits.core.prompt import Prompt, Region

VERSION_1 = Path(__file__).parents[1] / "data" / "formats" / "graph_v1.safetensors"
GRAPH = Graph(
    make_nodes(
        [NodeKind.EMBEDDING, NodeKind.UNIT, NodeKind.STATE, NodeKind.LOGIT],
        position=[0, 1, 1, 1],
        layer=[-1, 0, 1, 2],
        index=[7, 12, -1, 9],
        activation=[0, 1.5, 0, 0.75],
    ),
    make_edges([0, 1, 2], [1, 2, 3], [0.5, -0.25, 2.0], [False, True, False]),
    Prompt(
        ids=(7, 8, 9),
        pieces=("Déssel\n", " River?", " 河"),
        regions=(Region.PASSAGE, Region.QUESTION, Region.ANSWER),
        passage=(0, -1, -1),
        n_passages=1,
        final=(2,),
    ),
    {"model": "invented", "view": "layer", "pruning": {"share": 0.8, "cap": None}},
)


def assert_same(found, expected):
    assert np.array_equal(found.nodes, expected.nodes)
    assert np.array_equal(found.edges, expected.edges)
    assert (found.prompt, found.info) == (expected.prompt, expected.info)


def altered(folder, columns=(), **header):
    with safe_open(VERSION_1, "numpy") as file:
        stored = json.loads(file.metadata()["rag_circuits.graph"])
    tensors = {k: v for k, v in (load_file(VERSION_1) | dict(columns)).items() if v is not None}
    save_file(tensors, folder / "altered", {"rag_circuits.graph": json.dumps(stored | header)})
    return folder / "altered"


@pytest.mark.parametrize("graph", [GRAPH, Graph(GRAPH.nodes, GRAPH.edges), GRAPH.with_edges(GRAPH.edges[:0])])
def test_a_graph_comes_back_the_same(graph, tmp_path):
    save_graph(graph, str(tmp_path / "new" / "g.safetensors"))
    assert_same(load_graph(tmp_path / "new" / "g.safetensors"), graph)


def test_a_version_1_file_opens():
    assert_same(load_graph(VERSION_1), GRAPH)


def test_info_takes_numpy_values_and_refuses_objects(tmp_path):
    save_graph(replace(GRAPH, info={"kept": np.float32(0.5), "at": np.arange(2)}), tmp_path / "g")
    with pytest.raises(InputError, match="must be JSON data, but it holds a set"):
        save_graph(GRAPH.with_info(seen={1}), tmp_path / "g")
    assert load_graph(tmp_path / "g").info == {"kept": 0.5, "at": [0, 1]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "format 2, newer than 1: upgrade"),
        ({"prompt": {"ids": []}}, "damaged.*lacks 'pieces'"),
        ({"columns": {"edges.weight": None}}, "damaged.*lacks 'edges.weight'"),
        ({"columns": {"edges.weight": np.zeros(2, "f4")}}, "damaged"),
        ({"columns": {"edges.target": np.array([1, 2, 4], "i4")}}, "an edge's end is out of range"),
        ({"columns": {"nodes.kind": np.full(4, 99, "i1")}}, "kind is out of range"),
        ({"columns": {"nodes.position": np.full(4, 3, "i4")}}, "position is out of range"),
    ],
)
def test_a_newer_or_inconsistent_file_is_refused(change, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_graph(altered(tmp_path, **change))


@pytest.mark.parametrize("kept", [0, 5, 100, -3])
def test_a_file_cut_short_is_refused_in_one_line(kept, tmp_path):
    (tmp_path / "cut").write_bytes(VERSION_1.read_bytes()[:kept])
    with pytest.raises(InputError, match="damaged") as caught:
        load_graph(tmp_path / "cut")
    assert "\n" not in str(caught.value)


def test_other_files_are_refused(tmp_path):
    save_file({"weight": np.zeros(2)}, tmp_path / "model")
    with pytest.raises(InputError, match="not a graph that rag_circuits saved"):
        load_graph(tmp_path / "model")
    with pytest.raises(InputError, match="no such file"):
        load_graph(tmp_path / "absent")


def test_networkx_gets_every_attribute():
    converted = to_networkx(GRAPH)
    assert converted.graph == GRAPH.info
    assert converted.nodes[1] == {
        **{"kind": "unit", "position": 1, "layer": 0, "index": 12, "activation": 1.5},
        **{"token": " River?", "region": "question", "passage": -1},
    }
    assert list(converted.edges) == [(0, 1), (1, 2), (2, 3)]
    assert converted.edges[1, 2] == {"weight": -0.25, "residual": True}


def test_networkx_keeps_isolated_nodes_and_needs_no_prompt():
    converted = to_networkx(Graph(GRAPH.nodes, GRAPH.edges[:1]))
    assert len(converted) == 4
    assert "token" not in converted.nodes[3]


def test_networkx_is_imported_only_when_needed():
    code = "import sys, rag_circuits.core.conversion; sys.exit('networkx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
