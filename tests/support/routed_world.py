"""Questions and rows on which the right route is known."""

import numpy as np
import pandas as pd

from rag_circuits.core.example import Example, Passage


def planted_gains(signal, n=300):
    "Rows in which escalation helps where `x` is low if there is a `signal`, and otherwise by luck."
    rng = np.random.default_rng(0)
    x = rng.random(n)
    luck = rng.random(n)
    gain = np.where((x if signal else luck) < 0.4, 0.5, -0.3)
    return pd.DataFrame({"dataset": "a", "group": np.arange(n) // 2, "x": x, "f1": 0.4, "gain": gain})


def books_and_homes():
    "Passages, and pairs of a question that needs graph retrieval and one that does not."
    passages = []
    examples = []
    for n in range(20):
        passages.append(Passage(f"Its author is Writer{n}.", f"Book{n}"))
        passages.append(Passage(f"Home: town{n}.", f"Writer{n}"))
        examples.append(Example(f"a{n}", f"where is the author of Book{n} from?", gold=f"town{n}"))
        examples.append(Example(f"b{n}", f"home of Writer{n}?", gold=f"town{n}"))
    return passages, examples
