import numpy as np
import pytest
import torch
from tiny_models import answered
from transformers import LlamaConfig, LlamaForCausalLM

from rag_circuits.models.loading import load_model
from rag_circuits.tracing.flow import Candidates
from rag_circuits.tracing.trace import trace


@pytest.mark.parametrize("limit", [1, 7, 40, 10_000])
@pytest.mark.parametrize("kind", ["spread", "tied", "growing", "sparse"])
def test_the_heaviest_edges_are_kept_and_the_rest_are_counted(limit, kind):
    weights = torch.randn(12, 5, 30, generator=torch.Generator().manual_seed(0))
    weights = {
        "spread": weights,
        "tied": weights.round(),
        "growing": weights * 2.0 ** torch.arange(12)[:, None, None],
        "sparse": weights * (weights > 2.2),
    }[kind]
    candidates = Candidates(limit)
    for n, matrix in enumerate(weights):
        candidates.add(matrix.clone(), 100 * n, np.arange(5))
    edges, unlisted = candidates.result()
    assert (
        weights.numpy()[edges["source"] // 100, edges["target"], edges["source"] % 100] == edges["weight"]
    ).all()
    assert (
        len(set(edges[["source", "target"]].tolist()))
        == len(edges)
        >= min(limit, weights[..., 1:].count_nonzero())
    )
    ranked = np.sort(weights[..., 1:].abs().numpy(), axis=None)[::-1]
    assert np.sort(np.abs(edges["weight"]))[::-1].tolist() == ranked[: len(edges)].tolist()
    assert unlisted == pytest.approx(ranked[len(edges) :].sum(), rel=1e-5, abs=1e-4)


def test_with_no_limit_the_sink_is_kept_and_zeros_are_not():
    candidates = Candidates(None)
    candidates.add(torch.tensor([[9.0, 0.0, -1.0]]), 10, np.array([20]))
    edges, unlisted = candidates.result()
    assert (edges[["source", "target", "weight"]].tolist(), unlisted) == ([(10, 20, 9), (12, 20, -1)], 0)


@pytest.mark.parametrize("limit", [None, 7])
def test_how_much_is_gathered_at_once_changes_nothing(limit, monkeypatch):
    def found():
        candidates, random = Candidates(limit), torch.Generator().manual_seed(0)
        for n, shape in enumerate([(3, 4), (5, 9), (1, 2), (4, 30)]):
            candidates.add(torch.randn(shape, generator=random), 100 * n, np.arange(shape[0]) + 10 * n, n % 2)
        return candidates.result()

    edges, unlisted = found()
    monkeypatch.setattr("rag_circuits.tracing.flow._GATHERED", 20)
    assert found()[0].tolist() == edges.tolist()
    assert found()[1] == pytest.approx(unlisted)


def test_a_deeper_model_makes_the_host_wait_no_more_often(monkeypatch):
    monkeypatch.setattr("rag_circuits.tracing.flow._GATHERED", 2**22)  # as on a GPU

    class Waits(torch.overrides.TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.count += function.__name__ in (
                "cpu",
                "item",
                "tolist",
                "nonzero",
                "__float__",
                "__int__",
                "__bool__",
            )
            return function(*args, **kwargs or {})

    def waits(layers):
        sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        model = load_model(LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=layers)))
        with Waits() as mode:
            trace(model, answered([n % 60 for n in range(200)]), by_token=True, by_sentence=True)
        return mode.count

    assert 0 < waits(2) == waits(8) < 30
