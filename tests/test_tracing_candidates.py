import numpy as np
import pytest
import torch

from rag_circuits.tracing.flow import Candidates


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
