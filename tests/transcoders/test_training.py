"""Training transcoders, evaluating them, and the prompts that the experiments train on."""

import json
from dataclasses import replace
from itertools import islice

import pytest
import torch
from tiny_models import FAMILIES, answered, pair, random_ids, random_transcoders
from torch.nn import functional as F

from rag_circuits.core.errors import InputError, ModelError
from rag_circuits.core.prompt import Region
from rag_circuits.datasets.questions import load_questions
from rag_circuits.models.forward import record
from rag_circuits.study import survey as study
from rag_circuits.transcoders import step as training_step
from rag_circuits.transcoders import training
from rag_circuits.transcoders.files import load_transcoders
from rag_circuits.transcoders.fit import evaluate_transcoders
from rag_circuits.transcoders.sets import transcoder_input
from rag_circuits.transcoders.step import RECIPES, clip_rows, standard_frame
from rag_circuits.transcoders.training import fill_buffer, plan_tokens, train_transcoders

pytestmark = pytest.mark.filterwarnings("ignore:the (dev|test) split of chains")

PROMPTS = [random_ids(100, seed) for seed in range(130)]
UNSEEN = [random_ids(100, seed) for seed in range(1000, 1004)]
SMALL = replace(RECIPES["default"], tokens=1000, batch=64)


@pytest.fixture
def model():
    return pair("llama")[1]


@pytest.fixture
def small_buffer(monkeypatch):
    monkeypatch.setattr(training, "_BUFFER_TOKENS", 256)


def test_the_plan_has_exactly_the_tokens_asked_for_and_thins_a_repeated_opening(model):
    opening = random_ids(60, seed=500)
    plan = plan_tokens(model.network, (opening + ids[1:41] for ids in PROMPTS), 4000, seed=0)
    used = torch.cat([torch.from_numpy(at) for at in plan.positions])
    assert len(used) == 4000
    assert used.min() == 1
    assert plan.positions[0].tolist() == list(range(1, 100))
    assert 0.08 < (used < 60).float().mean() < 0.2


def test_buffers_hold_each_planned_token_once_with_its_own_output(model):
    network = model.network
    plan = plan_tokens(network, PROMPTS, 250, seed=0)
    rows = []
    for ids, at in zip(plan.prompts, plan.positions, strict=True):
        state = record(network, ids.tolist()).state(2)
        rows.append(
            torch.cat([transcoder_input("gained", network.blocks[2].mlp, state), state.mlp_out], 1)[at]
        )
    expected = torch.cat(rows).tolist()
    for stretch in (range(130), range(130, 250)):
        found = torch.cat([*fill_buffer(network, plan, stretch, seed=0)[2]], 1).tolist()
        assert found != expected[stretch.start : stretch.stop]
        assert sorted(found) == sorted(expected[stretch.start : stretch.stop])


@pytest.mark.parametrize("robust", [False, True])
def test_the_written_out_gradient_is_autograds(robust):
    random = torch.Generator().manual_seed(0)
    w = {name: t.requires_grad_() for name, t in training_step._random_start(6, 12, random).items()}
    x, y = torch.randn(2, 40, 6, generator=random)
    a = (x @ w["W_enc"].T + w["b_enc"]).relu()
    sizes = a * w["W_dec"].norm(dim=1)
    (
        (a @ w["W_dec"] + w["b_dec"] - y).square().sum() / 2
        + 0.3 * (sizes.log1p() if robust else sizes).sum()
    ).backward()
    with torch.no_grad():
        gradients, l0 = training_step._gradients(w, x, y, 0.3, robust)
    torch.testing.assert_close(gradients, {name: t.grad for name, t in w.items()})
    assert l0 == pytest.approx(float((a > 0).sum()) / 40)


def test_a_massive_token_neither_sets_the_scale_nor_takes_over_a_step():
    x, y = torch.randn(2, 4000, 16, generator=torch.Generator().manual_seed(0))
    y[7, 3] = 1000
    assert float(standard_frame(x, y)["y_scale"]) == pytest.approx(1, abs=0.1)
    assert float(clip_rows(y)[7].norm()) == pytest.approx(16)
    assert torch.equal(clip_rows(y)[8:], y[8:])


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_training_improves_on_its_start_and_reaches_the_target_l0(family, tmp_path):
    model = pair(family)[1]
    recipe = replace(SMALL, tokens=12_000, expansion=4, l0=10)
    untrained = replace(recipe, learning_rate=1e-9, batch=recipe.tokens)  # the same start, and one step
    start, end = (
        evaluate_transcoders(
            model, train_transcoders(model, PROMPTS, tmp_path / name, recipe=r), UNSEEN
        ).layers
        for name, r in (("start", untrained), ("end", recipe))
    )
    assert (start.explained > 0.2).all()
    assert (end.explained > start.explained + 0.05).all()
    assert end.l0.between(8, 12).all()


def test_the_released_recipe_learns_and_its_penalty_makes_it_sparser(model, tmp_path):
    released = RECIPES["released"]
    assert (released.expansion, released.l1, released.learning_rate, released.tokens) == (
        2,
        5e-4,
        1e-4,
        10**7,
    )
    quick = replace(released, tokens=12_000, batch=64, learning_rate=1e-2)
    weak, strong = (
        train_transcoders(model, PROMPTS, tmp_path / str(l1), recipe=replace(quick, l1=l1))
        for l1 in (5e-4, 3e-2)
    )
    assert weak[0].W_enc.shape == (24, 48)
    assert min(weak.fit.explained) > 0.3
    assert max(strong.fit.l0) < 0.7 * min(weak.fit.l0)


def interrupt(model, out, monkeypatch, recipe=SMALL):
    "Start a run, and stop it in its third buffer."

    def fill(network, plan, stretch, seed):
        if stretch.start >= 512:
            raise KeyboardInterrupt
        return fill_buffer(network, plan, stretch, seed)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(training, "fill_buffer", fill)
        train_transcoders(model, PROMPTS, out, recipe=recipe)


@pytest.mark.parametrize("recipe", [SMALL, replace(RECIPES["released"], tokens=1000, batch=64)])
def test_a_resumed_run_ends_in_the_same_weights(model, tmp_path, monkeypatch, small_buffer, recipe):
    whole = train_transcoders(model, PROMPTS, tmp_path / "whole", recipe=recipe)
    interrupt(model, tmp_path / "broken", monkeypatch, recipe)
    assert [path.name for path in (tmp_path / "broken").iterdir()] == ["checkpoint.safetensors"]
    starts = []
    monkeypatch.setattr(
        training, "fill_buffer", lambda *args: starts.append(args[2].start) or fill_buffer(*args)
    )
    resumed = train_transcoders(model, PROMPTS, tmp_path / "broken", recipe=recipe)
    assert starts in ([256, 512, 768], [512, 768])
    for ours, theirs in zip(resumed, whole, strict=True):
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert not (tmp_path / "broken" / "checkpoint.safetensors").exists()
    starts.clear()
    assert (
        train_transcoders(model, PROMPTS, tmp_path / "broken", recipe=recipe).fingerprint == whole.fingerprint
    )
    assert not starts


@pytest.mark.parametrize("finished", [False, True])
def test_other_settings_are_refused(model, tmp_path, monkeypatch, small_buffer, finished):
    if finished:
        train_transcoders(model, PROMPTS, tmp_path, recipe=SMALL)
    else:
        interrupt(model, tmp_path, monkeypatch)
    same = {"model": model, "prompts": PROMPTS, "out": tmp_path, "recipe": SMALL}
    for cause, change in {
        "tokens=1000, not 900": {"tokens": 900},
        "seed=0, not 1": {"seed": 1},
        "l0=64, not 4": {"recipe": replace(SMALL, l0=4)},
        "prompts=": {"prompts": PROMPTS[1:]},
        "revision=": {"model": pair("qwen2")[1]},
    }.items():
        with pytest.raises(InputError, match=cause):
            train_transcoders(**same | change)


def test_the_saved_set_says_how_it_was_made(model, tmp_path):
    trained = train_transcoders(model, PROMPTS, tmp_path / "a", recipe=SMALL, seed=3)
    manifest = json.loads((tmp_path / "a" / "transcoders.json").read_text())
    assert (manifest["format"], manifest["reads"], manifest["revision"]) == (1, "gained", model.revision)
    assert (manifest["training"]["tokens"], manifest["training"]["seed"]) == (1000, 3)
    assert load_transcoders(tmp_path / "a", model).fingerprint == trained.fingerprint
    assert train_transcoders(model, PROMPTS, tmp_path / "b", recipe=SMALL).fingerprint != trained.fingerprint
    torch.testing.assert_close(trained[0].W_dec.norm(dim=1), torch.ones(48))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"recipe": "paper"}, "choose from: default, released"),
        ({"tokens": 0}, "tokens must be a positive whole number"),
        ({"tokens": 5e3}, "tokens must be a positive whole number"),
        ({"tokens": 1}, "at least 2 tokens"),
        ({"seed": -1}, "seed must be"),
        ({"prompts": PROMPTS[:2]}, "give 198 tokens to train on, not the 1,000"),
        ({"prompts": ["some text"]}, "token ids below 96"),
        ({"prompts": [[1, 96]]}, "token ids below 96"),
        ({"prompts": [[1] * 1025]}, "window is 1,024"),
    ],
)
def test_bad_requests_are_refused_before_anything_is_written(model, tmp_path, change, cause):
    with pytest.raises(InputError, match=cause):
        train_transcoders(
            **{"model": model, "prompts": PROMPTS, "out": tmp_path / "out", "recipe": SMALL} | change
        )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "change", [{"l1": 1e-3}, {"l0": None}, {"batch": True}, {"learning_rate": float("nan")}]
)
def test_bad_recipes_are_refused(change):
    with pytest.raises(InputError):
        replace(SMALL, **change)


@pytest.mark.parametrize(
    ("file", "out", "cause"),
    [
        ("notes.txt", ".", "holds something else"),
        ("notes.txt", "notes.txt/set", "can't make the folder"),
        ("checkpoint.safetensors", ".", "is damaged"),
    ],
)
def test_a_folder_that_is_not_ours_is_left_alone(model, tmp_path, file, out, cause):
    (tmp_path / file).write_text("mine")
    with pytest.raises(InputError, match=cause):
        train_transcoders(model, PROMPTS, tmp_path / out, recipe=SMALL)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_run_that_diverges_saves_nothing(model, tmp_path):
    with pytest.raises(ModelError, match="diverged in layer 0"):
        train_transcoders(model, PROMPTS, tmp_path, recipe=replace(SMALL, learning_rate=1e30))
    assert not any(tmp_path.iterdir())


@torch.no_grad()
def plain_losses(family, ids, swap=None):
    "Token losses of the plain Hugging Face model, with what each MLP adds swapped by PyTorch's own hooks."
    hf, handles, seen = pair(family)[0], [], []
    for layer, block in enumerate(hf.transformer.h if family == "gpt2" else hf.model.layers):
        names = ("ln_2", "pre_feedforward_layernorm", "post_attention_layernorm")
        norm = next(getattr(block, name) for name in names if hasattr(block, name))
        last = getattr(block, "post_feedforward_layernorm", block.mlp)

        def hook(module, args, out, layer=layer):
            seen[-1]["out"] = out[0]
            return out if swap is None else torch.cat([out[0, :1], swap(layer, seen[-1])[1:]])[None]

        handles += [
            norm.register_forward_hook(lambda m, x, out: seen.append({"residual": x[0][0], "gained": out[0]}))
        ]
        handles += [last.register_forward_hook(hook)]
    logits = hf(torch.tensor([ids]), use_cache=False).logits[0]
    for handle in handles:
        handle.remove()
    return F.cross_entropy(logits[:-1], torch.tensor(ids[1:]), reduction="none"), seen


@pytest.mark.parametrize("reads", ["gained", "residual"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_evaluation_matches_one_made_on_the_plain_model(family, reads):
    model, ids = pair(family)[1], random_ids(30)
    weights, transcoders = random_transcoders(model, reads, skip=True)
    weights[1]["b_enc"][:5] = -1e3

    def active(layer, seen):
        return (seen[reads] @ weights[layer]["W_enc"] + weights[layer]["b_enc"]).relu()

    def predicted(layer, seen):
        w = weights[layer]
        return active(layer, seen) @ w["W_dec"] + w["b_dec"] + seen[reads] @ w["W_skip"].T

    found, clean = evaluate_transcoders(model, transcoders, [answered(ids)]), plain_losses(family, ids)[1]
    losses = found.losses.set_index("scope")
    for name, swap in {
        "model": None,
        "replacement": predicted,
        "mean_ablated": lambda layer, seen: clean[layer]["out"][1:].mean(0).expand(30, -1),
        "zero_ablated": lambda layer, seen: 0 * seen["out"],
    }.items():
        expected = plain_losses(family, ids, swap)[0]
        assert losses[name].to_dict() == pytest.approx(
            {"text": float(expected.mean()), "answer": float(expected[-2:].mean())}, abs=1e-4
        )
    y, a, row = clean[1]["out"][1:], active(1, clean[1])[1:], found.layers.iloc[1]
    explained = 1 - (predicted(1, clean[1])[1:] - y).square().sum() / (y - y.mean(0)).square().sum()
    assert row.explained == pytest.approx(float(explained), rel=1e-3)
    assert row.l0 == pytest.approx(float((a > 0).sum()) / 29)
    assert row.dead == pytest.approx(float((a.sum(0) == 0).float().mean()))
    assert row.dead >= 0.25


def test_the_evaluation_leaves_out_the_opening_and_has_a_row_for_each_prompt(tiny_chat):
    prompts = list(islice(study.rag_prompts(tiny_chat, datasets=["chains"], held_out=True), 2))
    transcoders = random_transcoders(tiny_chat)[1]
    losses = evaluate_transcoders(tiny_chat, transcoders, iter(prompts)).losses
    assert losses[["prompt", "scope", "tokens"]].to_numpy().tolist() == [
        row
        for i, p in enumerate(prompts)
        for row in ([i, "text", len(p) - p.positions(Region.PASSAGE)[0]], [i, "answer", len(p.final)])
    ]
    with pytest.raises(InputError, match="no prompts"):
        evaluate_transcoders(tiny_chat, transcoders, [])


def test_training_prompts_are_repeatable_answered_and_in_both_styles(tiny_chat):
    def first(**options):
        return list(islice(study.rag_prompts(tiny_chat, datasets=["chains"], **options), 4))

    prompts = first()
    assert [p.ids for p in prompts] == [p.ids for p in first()] != [p.ids for p in first(seed=1)]
    assert ["Reasoning:" in p.text for p in prompts] == [False, True, False, True]
    golds = {e.gold for e in load_questions("chains", split="dev")}
    assert all("".join(p.pieces[t] for t in p.final).strip() in golds for p in prompts)
    with pytest.raises(InputError, match="a list of one or more names"):
        next(study.rag_prompts(tiny_chat, datasets="chains"))


def test_training_held_out_and_test_questions_share_no_group():
    dev = load_questions("chains", split="dev")
    train, held = (
        {e.group for e in islice(study._training_questions("chains", side, 0), 2 * len(dev))}
        for side in (False, True)
    )
    assert train | held == {e.group for e in dev}
    assert not train & held
    assert not (train | held) & {e.group for e in load_questions("chains", split="test")}


def test_ensure_trains_once_for_each_setting(tiny_chat, tmp_path, monkeypatch):
    monkeypatch.setenv("RAG_CIRCUITS_CACHE", str(tmp_path))
    same = {"datasets": ["chains"], "tokens": 600}
    changes = [{}, {"tokens": 700}, {"seed": 1}, {"recipe": "released"}]
    made = [study.ensure_transcoders(tiny_chat, **same | change).fingerprint for change in changes]
    assert len(set(made)) == len(list((tmp_path / "transcoders").iterdir())) == 4
    monkeypatch.setattr(study, "train_transcoders", lambda *args, **options: pytest.fail("trained again"))
    assert study.ensure_transcoders(tiny_chat, **same).fingerprint == made[0]
