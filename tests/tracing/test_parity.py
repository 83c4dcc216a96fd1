"""benchmarks/parity.py on the reference graph, and on copies of it that are changed."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

ROOT = Path(__file__).parents[2]
REFERENCE = ROOT / "tests/data/reference/tiny_llama"


@pytest.fixture
def parity(monkeypatch, capsys):
    "Run the script as its command line does, but without importing the libraries again."

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["parity.py", *map(str, arguments)])
        with pytest.raises(SystemExit) as caught:
            runpy.run_path(str(ROOT / "benchmarks/parity.py"), run_name="__main__")
        return caught.value.code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(REFERENCE, tmp_path / "copy"))


def edit(path, change):
    tensors = {name: tensor.copy() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file({name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}, path)


def keep(features, logits=3):
    "An edit that keeps these features, in this order, and the first logits."

    def change(graph):
        count, size = len(graph["features"]), len(graph["adjacency"])
        kept = np.arange(count)[features]
        nodes = np.r_[kept, count : size - 3 + logits]
        graph["adjacency"], graph["logit_ids"] = (
            graph["adjacency"][np.ix_(nodes, nodes)],
            graph["logit_ids"][:logits],
        )
        graph["features"], graph["activations"] = graph["features"][kept], graph["activations"][kept]

    return change


def test_our_graphs_equal_circuit_tracers(parity):
    status, printed = parity(REFERENCE, "--complete")
    assert status == 0, printed
    assert all(name in printed for name in ("feature graph", "layer view", "token view", "largest error"))


@pytest.mark.parametrize("change", [keep(slice(None, None, -1)), keep(slice(None, None, 3), logits=1)])
def test_another_order_or_a_part_of_the_graph(parity, folder, change):
    edit(folder / "graph.safetensors", change)
    status, printed = parity(folder)
    assert status == 0, printed


@pytest.mark.parametrize("by", [3e-4, np.nan])
@pytest.mark.parametrize(
    ("name", "at"),
    [("adjacency", (150, 3)), ("adjacency", (3, 150)), ("adjacency", (-1, -4)), ("activations", 7)],
)
def test_one_changed_number_fails(parity, folder, name, at, by):
    edit(folder / "graph.safetensors", lambda graph: np.add.at(graph[name], at, by))
    status, printed = parity(folder)
    assert (status, "FAIL" in printed) == (1, True)


def test_a_wrong_direct_graph_fails_though_the_feature_graph_is_right(parity, monkeypatch):
    from rag_circuits.tracing import direct

    right = direct.against
    monkeypatch.setattr(direct, "against", lambda *arguments: 1.01 * right(*arguments))
    status, printed = parity(REFERENCE)
    errors = {line[:26].strip(): line[26:] for line in printed.splitlines()}
    assert status == 1
    assert float(errors["feature graph"]) < 1e-4
    assert min(float(errors[f"direct graph, {view} view"]) for view in ("layer", "token")) > 1e-4


def test_a_feature_that_we_lack_fails(parity, folder):
    edit(
        folder / "transcoders/layer_1.safetensors", lambda weights: np.add.at(weights["b_enc"], slice(9), -50)
    )
    status, printed = parity(folder)
    assert (status, "missing features" in printed) == (1, True)


def test_a_feature_that_only_we_have_fails(parity, folder):
    def add_a_feature(weights):
        for name, value in [("W_enc", 0), ("b_enc", 0.1), ("W_dec", 0.1)]:
            weights[name] = np.concatenate([weights[name], np.full_like(weights[name][:1], value)])

    edit(folder / "transcoders/layer_1.safetensors", add_a_feature)
    assert parity(folder)[0] == 1
    status, printed = parity(folder, "--complete")
    assert (status, "11 extra features" in printed) == (1, True)


def test_an_unusable_folder(parity, folder):
    edit(folder / "graph.safetensors", lambda graph: graph.update(input_ids=graph["input_ids"][1:]))
    assert parity(folder)[0] == 2
    (folder / "graph.safetensors").unlink()
    assert parity(folder)[0] == 2
    assert parity(folder / "nowhere")[0] == 2
