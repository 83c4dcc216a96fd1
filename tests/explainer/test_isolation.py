"""An error costs one answer, unless it would cost them all."""

import pytest

from rag_circuits.core.errors import ModelError
from rag_circuits.explainer.isolation import each, together


def raising(error):
    def step(_):
        raise error

    return step


def test_a_broken_batch_keeps_what_it_finished_and_tries_the_rest_alone():
    batches = []

    def parse(texts):
        batches.append(texts)
        return ((place, int(text)) for place, text in enumerate(texts))

    earlier = KeyError("an earlier step's")
    results = dict(each(str, together(parse, {3: "1", 4: "two", 5: earlier, 6: "3"})))
    assert (results[3], type(results[4]), results[5], results[6]) == ("1", ValueError, earlier, "3")
    assert batches == [["1", "two", "3"], ["two"], ["3"]]


def test_a_full_disk_and_a_model_that_cannot_be_loaded_stop_the_run():
    with pytest.raises(OSError, match="full"):
        list(each(raising(OSError("full")), iter([(0, "a")])))
    with pytest.raises(ModelError, match="absent"):
        list(together(raising(ModelError("absent")), {0: "a", 1: "b"}))
