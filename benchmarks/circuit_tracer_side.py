"""The peer's half of `peers.py`. It runs in circuit-tracer's own environment, and imports nothing of ours.

Usage: circuit_tracer_side.py FOLDER, which holds `model/`, `transcoders/` and `job.json`.
It adds `graph.safetensors`, laid out as `parity.py` reads it, and `seconds.json`.
"""

import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from circuit_tracer import attribute
from circuit_tracer.replacement_model.replacement_model_transformerlens import TransformerLensReplacementModel
from circuit_tracer.transcoder.single_layer_transcoder import TranscoderSet, load_relu_transcoder
from safetensors.torch import save_file
from transformer_lens import HookedTransformerConfig
from transformer_lens.pretrained.weight_conversions import convert_llama_weights
from transformers import LlamaForCausalLM


def replacement_model(folder: Path, length: int, dtype: torch.dtype) -> Any:
    hf = LlamaForCausalLM.from_pretrained(folder / "model", dtype=dtype)
    c, rope = hf.config, json.loads((folder / "model/config.json").read_text())["rope_parameters"]
    if rope["rope_type"] != "default" or c.attention_bias or c.mlp_bias:
        raise SystemExit("the peer is built here for a plain Llama only")
    config = HookedTransformerConfig(
        n_layers=c.num_hidden_layers, d_model=c.hidden_size, d_mlp=c.intermediate_size, d_vocab=c.vocab_size,
        n_heads=c.num_attention_heads, d_head=c.head_dim, n_ctx=length, eps=c.rms_norm_eps,
        n_key_value_heads=c.num_key_value_heads if c.num_key_value_heads != c.num_attention_heads else None,
        act_fn=c.hidden_act, normalization_type="RMS", final_rms=True, gated_mlp=True,
        positional_embedding_type="rotary", rotary_dim=c.head_dim, rotary_base=rope["rope_theta"],
        rotary_adjacent_pairs=False, original_architecture="LlamaForCausalLM", init_weights=False,
        device="cpu", dtype=dtype,
    )  # fmt: skip
    files = [str(folder / f"transcoders/layer_{n}.safetensors") for n in range(config.n_layers)]
    cpu = torch.device("cpu")
    layers = {n: load_relu_transcoder(file, n, cpu, dtype, False, False) for n, file in enumerate(files)}
    transcoders = TranscoderSet(layers, "mlp.hook_in", "mlp.hook_out", "local")
    model = TransformerLensReplacementModel.from_config(config, transcoders)
    weights = {
        name.replace(".mlp.", ".mlp.old_mlp.").replace("unembed.", "unembed.old_unembed."): weight
        for name, weight in convert_llama_weights(hf, config).items()
    }
    model.load_state_dict(weights, strict=False)
    # Given ids, it asks a tokenizer only whether the first is special, and for labels.
    model.tokenizer = SimpleNamespace(
        padding_side="right",
        pad_token_id=None,
        vocab_size=c.vocab_size,
        all_special_ids=list(range(c.vocab_size)),
        decode=lambda ids: "",
    )
    return model


def main() -> None:
    folder = Path(sys.argv[1])
    job = json.loads((folder / "job.json").read_text())
    torch.set_num_threads(job["threads"])
    model = replacement_model(folder, len(job["ids"]), getattr(torch, job["dtype"]))
    attribute(job["ids"][:8], model, max_feature_nodes=4, batch_size=4)  # warms up
    options = {"batch_size": job["batch"], "update_interval": job["step"] // job["batch"]}
    start = time.perf_counter()
    graph = attribute(job["ids"], model, max_feature_nodes=job["nodes"], **options)
    (folder / "seconds.json").write_text(json.dumps(time.perf_counter() - start))
    tensors = {
        "input_ids": graph.input_tokens,
        "logit_ids": graph.logit_token_ids,
        "features": graph.active_features[graph.selected_features],
        "activations": graph.activation_values[graph.selected_features].float(),
        "adjacency": graph.adjacency_matrix,
    }
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "graph.safetensors")


if __name__ == "__main__":
    main()
