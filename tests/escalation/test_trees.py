import numpy as np
import pytest
from sklearn.ensemble import GradientBoostingClassifier

from rag_circuits.escalation import trees


def test_our_arrays_predict_as_scikit_learn_does(monkeypatch):
    made = []
    monkeypatch.setattr(
        trees,
        "GradientBoostingClassifier",
        lambda **o: made.append(GradientBoostingClassifier(**o)) or made[0],
    )
    x = np.random.default_rng(0).normal(size=(200, 5))
    fitted = trees.fit_trees(x[:100], x[:100, 0] * x[:100, 1] > 0.2)
    assert trees.predict_trees(fitted, x) == pytest.approx(made[0].predict_proba(x)[:, 1])
