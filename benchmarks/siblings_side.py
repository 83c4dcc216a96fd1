"""The side of context-cite and at2 in `siblings.py`, run in their environment.

It reads a job from standard input. It writes what at2's training took, and for each tool and case, a score
for each passage and the processor seconds taken.
"""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import numpy as np
import sources_side
import torch
from sources_side import Case, Tool
from transformers import BatchEncoding, DynamicCache

# The sources are given, so no text is split: spaCy is left out, and nltk fetches nothing.
sys.modules["spacy.lang.en"] = mock.MagicMock()
with mock.patch("nltk.download"):
    from at2 import AT2Attributor, AT2FeatureExtractor, AT2ScoreEstimator, AT2Trainer
    from at2.tasks import AttributionTask
    from at2.tasks.base import compute_logit_probs, create_masks


@contextmanager
def each_mask_once(model: Any) -> Iterator[None]:
    """Within the block, the model runs an input once, and gives the same output when it is asked again."""
    forward = model.forward
    outputs = {}

    def remembering(**batch: Any) -> Any:
        key = json.dumps(batch, default=lambda tensor: tensor.tolist())
        if key not in outputs:
            outputs[key] = forward(**batch)
        return outputs[key]

    with mock.patch.object(model, "forward", remembering):
        yield
    outputs.clear()


class LoggedTask(AttributionTask):
    """An at2 task whose tokens, answer and sources are given."""

    input_text = ""

    def __init__(self, case: Case, model: Any, tokenizer: Any) -> None:
        super().__init__(model, tokenizer, cache={"text": ""})  # with a text, it generates no answer
        self.case = case

    def get_tokens(self, return_tensors: str | None = None) -> BatchEncoding:
        tokens = {"input_ids": self.case["ids"]}
        return BatchEncoding(tokens, tensor_type=return_tensors, prepend_batch_axis=True)

    @property
    def target_token_range(self) -> tuple[int, int]:
        return self.case["start"], len(self.case["ids"])

    def _get_source_token_ranges(self) -> list[tuple[int, int]]:
        return [(tokens[0], tokens[-1] + 1) for tokens in self.case["sources"]]

    def get_masks_and_logit_probs(self, num_masks: int, alpha: float, base_seed: int, **_: Any) -> Any:
        """at2's training ablations. Each distinct one is run once, from where it differs from the last."""
        masks = create_masks(num_masks, self.num_sources, alpha, base_seed)
        distinct, copies = np.unique(masks, axis=0, return_inverse=True)
        ids = torch.tensor([self.case["ids"]])
        answer = ids[:, self.case["start"] :]
        cache = DynamicCache()
        last_seen = None
        logit_probs = []
        for mask in distinct:
            seen = torch.tensor([self.get_ablated_inputs(mask)["attention_mask"]])
            shared = 0 if last_seen is None else int((seen != last_seen).int().argmax())
            cache.crop(shared)
            output = self.model(
                ids[:, shared:], seen, past_key_values=cache, logits_to_keep=answer.numel() + 1
            )
            logit_probs.append(compute_logit_probs(output.logits[:, :-1], answer))
            last_seen = seen
        return masks, torch.cat(logit_probs).float().numpy()[copies]


def train_at2(model: Any, tokenizer: Any, cases: list[Case], path: Path) -> None:
    """Run at2's trainer with its defaults, but with every case in each batch, and save the estimator."""
    start = time.process_time()
    np.random.seed(0)
    config = model.config
    features = AT2FeatureExtractor(config.num_hidden_layers, config.num_attention_heads, config.model_type)
    with TemporaryDirectory() as folder:
        trainer = AT2Trainer(
            Path(folder), cases, model, tokenizer, LoggedTask, features, split_target_by=None
        )
        # The tasks hold their answers. With this file there, `generate` only counts their sources.
        trainer.generations_save_path.mkdir()
        answers = dict.fromkeys(range(len(cases)), "")
        (trainer.generations_save_path / "0_of_1.json").write_text(json.dumps(answers))
        trainer.generate()
        trainer.compute_features_and_outputs()
        estimator = trainer.train(batch_size=len(cases), device="cpu")
    estimator.save(path, extras={"questions": len(cases), "cpu_seconds": time.process_time() - start})


def at2(model: Any, tokenizer: Any, estimator: Any) -> Tool:
    def run(case: Case) -> Any:
        return AT2Attributor(LoggedTask(case, model, tokenizer), estimator).get_attribution_scores()

    return run


def context_cite(model: Any, tokenizer: Any) -> Tool:
    """As in `sources.py`, on the model that is loaded. Its solver still gets all 64 ablations."""
    with mock.patch.object(sources_side, "pretrained", return_value=(model, tokenizer)):
        cite = sources_side.context_cite(folder="", dtype="")

    def run(case: Case) -> Any:
        with each_mask_once(model):
            [scores] = cite(case)
        return scores

    return run


def timed(tool: Tool, case: Case) -> dict[str, Any]:
    start = time.process_time()
    scores = tool(case).tolist()
    return {"scores": scores, "cpu_seconds": time.process_time() - start}


def run_job(folder: str, job: dict[str, Any]) -> dict[str, Any]:
    model, tokenizer = sources_side.pretrained(folder, job["dtype"])
    path = Path(job["estimator"])
    if not path.exists():
        train_at2(model, tokenizer, job["training"], path)
    estimator = AT2ScoreEstimator.load(path)

    tools = {"context-cite": context_cite(model, tokenizer), "at2": at2(model, tokenizer, estimator)}
    results = {}
    for name, tool in tools.items():
        tool(job["warm_up"])
        results[name] = [timed(tool, case) for case in job["cases"][name]]
    return {"training": estimator.kwargs["extras"], "tools": results}


def main() -> None:
    with redirect_stdout(sys.stderr):
        results = run_job(sys.argv[1], json.load(sys.stdin))
    print(json.dumps(results))


if __name__ == "__main__":
    main()
