"""Times generation under attention control against plain generation. Goal: 1.10 times or less.

Both sides decode the same number of tokens for the same batch: with Hugging Face's `generate` under
`attention_control`, and with our own forward pass. The whole call is timed, the making of masks included.
"""

from dataclasses import replace
from functools import partial

import harness
import pandas as pd
import torch

from rag_circuits.core.prompt import Control, Prompt
from rag_circuits.models.control import attention_control
from rag_circuits.models.forward import Tape, feed, step
from rag_circuits.models.loading import Model, load_model
from rag_circuits.models.prompts import build_prompt


def hugging_face(model: Model, prompts: list[Prompt], new: int, control: Control | None) -> None:
    ids = {"input_ids": [list(prompt.ids) for prompt in prompts]}
    batch = model.tokenizer.pad(ids, padding_side="left", return_tensors="pt").to(model.network.device)
    run = partial(model.hf.generate, **batch, min_new_tokens=new, max_new_tokens=new, do_sample=False)
    if control is None:
        run()
    else:
        with attention_control(model.hf, prompts, control):
            run()


def ours(model: Model, prompts: list[Prompt], new: int, control: Control | None) -> None:
    tapes = [Tape(model.network, len(p) + new).follow(replace(p, control=control)) for p in prompts]
    ends = [feed(tape, p.ids)[-1] for tape, p in zip(tapes, prompts, strict=True)]
    logits = model.network.logits(torch.stack(ends))
    for _ in range(new - 1):
        logits = step(tapes, logits.argmax(-1, keepdim=True).tolist())


@torch.no_grad()
def main() -> None:
    parser = harness.parser(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, nargs="+", default=[600, 450], help="each prompt's length")
    parser.add_argument("--new-tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    model = load_model(args.model, dtype=args.dtype)
    examples = [replace(harness.example_of_length(model, n), answer=None) for n in args.tokens]
    prompts, rows = [build_prompt(model.tokenizer, example) for example in examples], []
    for name, work in {"Hugging Face generate": hugging_face, "our generation": ours}.items():
        arms = {"plain": None, "controlled": Control()}
        jobs = {arm: partial(work, model, prompts, args.new_tokens, control) for arm, control in arms.items()}
        times = pd.DataFrame(harness.take_turns(jobs, args.rounds))
        ratio = harness.spread(list(times["controlled"] / times["plain"]))
        rows.append(
            {"job": name, "plain_seconds": times["plain"].median(), "ratio": ratio.pop("median"), **ratio}
        )
    about = {"tokens": list(map(len, prompts)), "new_tokens": args.new_tokens, "rounds": args.rounds}
    harness.save(pd.DataFrame(rows), args.out, "control", model, **about)


if __name__ == "__main__":
    main()
