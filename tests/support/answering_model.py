"""A tiny model that finishes its answers, for running the experiments.

A random model's answers are all wrong and cut off, which leaves the code for graded answers unused. So the
tiny model is random only as noise around a few weights that are set here. It replies "I think it is NAME" and
stops. NAME is whichever of its four names the prompt mentions most. They are the answers to some of the chain
set's first questions, so it gets some questions right and the others wrong.
"""

import json
import warnings
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import ByteLevelBPETokenizer

from rag_circuits.datasets.questions import load_questions

WIDTH = 64
HEADS = 4
LAYERS = 4
NAMES = 4
END = "<|end|>"
OPENING = ["I think ", "it is "]
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
# The residual stream: which name a token is, how often each name was seen, and what kind of token it is.
IS_NAME = np.arange(NAMES)
SEEN = NAMES + np.arange(NAMES)
OTHER, FIRST_WORDS, SECOND_WORDS, ANY_NAME = 2 * NAMES + np.arange(4)


def make_tokenizer() -> tuple[ByteLevelBPETokenizer, list[str]]:
    "A small tokenizer of the chain set's text, and the names that it holds as single tokens."
    with warnings.catch_warnings(action="ignore"):  # about the questions that need more passages
        dev, test = (load_questions("chains", split=split, passages=4, n=24) for split in ("dev", "test"))
    names = [example.gold for example in (dev[0], test[0], test[2], test[5])]
    texts = [text for e in dev + test for text in (e.question, *(p.text for p in e.passages))]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, 1000, show_progress=False, special_tokens=["<|start|>", END])
    tokenizer.add_tokens([*OPENING, *names])
    return tokenizer, names


def random_weights(vocabulary: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    square = (WIDTH, WIDTH)
    shapes = {"model.embed_tokens": (vocabulary, WIDTH), "lm_head": (vocabulary, WIDTH)}
    norms = ["model.norm"]
    for layer in (f"model.layers.{n}" for n in range(LAYERS)):
        shapes |= {f"{layer}.self_attn.{part}_proj": square for part in "qkvo"}
        shapes |= {f"{layer}.mlp.{part}_proj": square for part in ("gate", "up", "down")}
        norms += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
    weights = {name: rng.normal(0, 0.02, shape) for name, shape in shapes.items()}
    return weights | {name: np.ones(WIDTH) for name in norms}


def teach_to_answer(weights: dict[str, np.ndarray], opening: list[int], names: list[int], end: int) -> None:
    embed = weights["model.embed_tokens"]
    unembed = weights["lm_head"]
    embed[:, IS_NAME] = 0
    embed[:, SEEN] = 0
    embed[:, OTHER] = 1
    embed[[*opening, *names], OTHER] = 0
    embed[opening, [FIRST_WORDS, SECOND_WORDS]] = embed[names, ANY_NAME] = embed[names, IS_NAME] = 1
    # The first head attends almost evenly, and so counts each name's mentions.
    weights["model.layers.0.self_attn.v_proj"][IS_NAME] = np.eye(NAMES, WIDTH)
    weights["model.layers.0.self_attn.o_proj"][SEEN, IS_NAME] = 8
    # Each kind of token is followed by the next kind.
    unembed[[*opening, end], [OTHER, FIRST_WORDS, ANY_NAME]] = unembed[names, SECOND_WORDS] = 8
    unembed[names, SEEN] = 4


def save_tiny_model(folder: Path) -> list[str]:
    "Write the model to a new folder, and return the names that it can answer with."
    tokenizer, names = make_tokenizer()
    vocabulary = tokenizer.get_vocab_size()
    number = tokenizer.token_to_id
    weights = random_weights(vocabulary)
    teach_to_answer(weights, [*map(number, OPENING)], [*map(number, names)], number(END))
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "vocab_size": vocabulary}
    sizes |= {"num_hidden_layers": LAYERS, "num_attention_heads": HEADS, "max_position_embeddings": 4096}
    config = {"model_type": "llama", "bos_token_id": 0, "eos_token_id": number(END), **sizes}
    chat = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END, "chat_template": TEMPLATE}
    folder.mkdir(parents=True)
    save_file(
        {f"{name}.weight": w.astype("float32") for name, w in weights.items()}, folder / "model.safetensors"
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps(chat))
    return names
