"""Time and peak memory of a `flow` trace against the prompt's length, beside a plain forward pass and
our memory estimate. Goal: 6,000 tokens on SmolLM2-360M in under 10 GB.

`--random-8b` measures a model of Llama-3-8B's shape with random weights and random tokens, which costs
what the real one does and needs no download. It wants a GPU.
"""

import harness
import pandas as pd
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from rag_circuits.core.prompt import Prompt, Region
from rag_circuits.models.loading import DEFAULT_MODEL, Model, load_model
from rag_circuits.models.prompts import build_prompt
from rag_circuits.tracing.memory import flow_memory
from rag_circuits.tracing.trace import trace


def random_8b() -> Model:
    sizes = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        config = LlamaConfig(**sizes, max_position_embeddings=8192)
        return load_model(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16))


def prompt_of_length(model: Model, tokens: int) -> Prompt:
    if model.tokenizer is not None:
        return build_prompt(model.tokenizer, harness.example_of_length(model, tokens))
    ids, asked = torch.randint(model.hf.config.vocab_size, (tokens,)).tolist(), tokens - 32
    prompt = Prompt((), (), (), ()).extend(ids[:asked], [""] * asked, Region.QUESTION)
    return prompt.extend(ids[asked:], [""] * 32, Region.ANSWER)


@torch.no_grad()
def measure(model: Model, prompt: Prompt) -> dict[str, float]:
    network, gaps = model.network, []
    with harness.peak_memory(model) as used:
        traced = harness.seconds(lambda: gaps.append(trace(model, prompt).credit.gap))
    ids = torch.tensor([prompt.ids], device=network.device)
    forward = harness.seconds(lambda: model.hf(ids, use_cache=False, logits_to_keep=32))
    parts = flow_memory(model.hf.config, len(prompt), dtype=network.dtype, device=network.device.type)
    return {
        "tokens": len(prompt),
        "seconds": traced,
        "forward_seconds": forward,
        "passes": traced / forward,
        "peak_gb": used["peak"] / 1e9,
        "added_gb": (used["peak"] - used["before"]) / 1e9,
        "estimated_gb": sum(parts.values()) / 1e9,
        "estimated_added_gb": (sum(parts.values()) - parts["weights"]) / 1e9,
        "gap": gaps[0],
    }


def main() -> None:
    parser = harness.parser(__doc__, DEFAULT_MODEL)
    parser.add_argument("--tokens", type=int, nargs="+", default=[500, 1500, 3000, 6000])
    parser.add_argument("--random-8b", action="store_true")
    args = parser.parse_args()
    model = random_8b() if args.random_8b else load_model(args.model, dtype=args.dtype)
    measure(model, prompt_of_length(model, min(args.tokens)))  # warms up
    rows = pd.DataFrame([measure(model, prompt_of_length(model, tokens)) for tokens in args.tokens])
    harness.save(rows, args.out, "length_random_8b" if args.random_8b else "length", model)


if __name__ == "__main__":
    main()
