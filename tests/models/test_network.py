"""Devices and number types either work or are refused at the start."""

import pickle

import pytest
import torch
from accelerate import cpu_offload
from tiny_models import answered, assert_close, random_hf, random_ids
from transformers import AutoModelForCausalLM

from rag_circuits.core.errors import InputError, ModelError
from rag_circuits.models.loading import choose_device, load_generator, load_model
from rag_circuits.tracing.trace import trace


@pytest.mark.parametrize("device", ["mps", "mps:0", "meta"])
def test_a_device_that_cannot_trace_is_refused(device):
    with pytest.raises(InputError, match=f"'{device}': tracing runs only on cpu or cuda"):
        choose_device(device)


def test_a_model_that_is_already_on_such_a_device_is_refused(monkeypatch):
    hf = random_hf("llama")
    monkeypatch.setattr(type(hf), "device", torch.device("mps"))
    with pytest.raises(ModelError, match="on 'mps': move it to cpu or cuda"):
        load_model(hf)


@pytest.mark.parametrize("load", [load_model, load_generator])
def test_an_offloaded_model_is_refused(load):
    with pytest.raises(ModelError, match="offloaded"):
        load(cpu_offload(random_hf("llama"), torch.device("cpu")))


def test_a_worker_reloads_a_float16_model_and_traces_it(tmp_path):
    random_hf("llama").save_pretrained(tmp_path)
    model = load_model(AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float16))
    again = pickle.loads(pickle.dumps(model))
    prompt = answered(random_ids(50))
    exact = trace(load_model(tmp_path, dtype="float32"), prompt).credit.tokens
    assert again.identity == model.identity
    assert again.identity["dtype"] == "float16"
    assert_close(trace(again, prompt).credit.tokens, exact, 0.03)


def test_a_worker_reloads_a_float16_model_that_only_answers(tmp_path):
    random_hf("starcoder2").save_pretrained(tmp_path)
    model = load_generator(AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float16))
    again = pickle.loads(pickle.dumps(model))
    assert (type(again), again.identity) == (type(model), model.identity)
