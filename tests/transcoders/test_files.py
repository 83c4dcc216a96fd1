"""Loading transcoders: every layout, the input conventions, the cache, and what is refused."""

import json
import re
import shutil
from fnmatch import fnmatchcase
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
from sae_lens import SAE, JumpReLUSkipTranscoder, JumpReLUTranscoder, SkipTranscoder, Transcoder
from sae_lens.loading import pretrained_sae_loaders
from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory
from safetensors.torch import load_file, save_file
from tiny_models import answered, random_hf, random_ids

from rag_circuits.core.errors import InputError, ModelError
from rag_circuits.models.loading import load_model
from rag_circuits.tracing.method import Method
from rag_circuits.tracing.trace import trace
from rag_circuits.transcoders import sets
from rag_circuits.transcoders.files import find_transcoders, load_transcoders, save_transcoders
from rag_circuits.transcoders.sets import TranscoderSet, make_transcoder, reconstruct

REFERENCE = Path(__file__).parents[1] / "data" / "reference" / "tiny_llama"
CONFIG = "model_kind: transcoder_set\nfeature_input_hook: mlp.hook_in\n"


def relu_model(**options):
    return load_model(random_hf("gpt2", activation_function="relu"), **options)


@pytest.fixture(scope="module")
def model():
    return relu_model()


def own_neurons(model, reads="gained"):
    "A ReLU model's neurons are a perfect set, for the vector before the norm's gain or after it."
    layers = []
    for block in model.network.blocks:
        mlp = block.mlp
        encoder, bias = mlp.pre.weight.T, mlp.pre.bias
        if reads == "normalised":
            encoder, bias = encoder * mlp.norm.gain[:, None], bias + mlp.norm.bias @ encoder
        weights = {"W_enc": encoder, "b_enc": bias, "W_dec": mlp.down.weight.T, "b_dec": mlp.down.bias}
        layers.append({name: w.detach().clone().contiguous() for name, w in weights.items()})
    return layers


def with_extras(layers):
    "The same layers with small thresholds and a small skip connection."
    random = torch.Generator().manual_seed(0)
    return [
        w
        | {"threshold": 0.1 * torch.rand(len(w["b_enc"]), generator=random)}
        | {"W_skip": 0.01 * torch.randn(len(w["b_dec"]), len(w["b_dec"]), generator=random)}
        for w in layers
    ]


def write_tracer(folder, layers, config=CONFIG):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.yaml").write_text(config)
    for i, weights in enumerate(layers):
        named = {f"activation_function.{k}" if k == "threshold" else k: w for k, w in weights.items()}
        save_file(named | {"W_enc": weights["W_enc"].T.contiguous()}, folder / f"layer_{i}.safetensors")
    return folder


def write_gemma_scope_2(path, w):
    path.parent.mkdir(parents=True, exist_ok=True)
    tensors = {"w_enc": w["W_enc"], "w_dec": w["W_dec"], "affine_skip_connection": w["W_skip"].T.contiguous()}
    save_file(tensors | {name: w[name] for name in ("b_enc", "b_dec", "threshold")}, path)


def write_saelens(folder, layers, **changes):
    for i, weights in enumerate(layers):
        coder = make_transcoder(weights, hook_name=f"blocks.{i}.mlp.hook_in")
        _, config = coder.save_model(folder / f"blocks.{i}.mlp.hook_in")
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return folder


def assert_holds(transcoders, layers):
    assert len(transcoders) == len(layers)
    for coder, weights in zip(transcoders, layers, strict=True):
        torch.testing.assert_close(dict(coder.state_dict()), weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("extras", "kind"),
    [
        ((), Transcoder),
        (("W_skip",), SkipTranscoder),
        (("threshold",), JumpReLUTranscoder),
        (("threshold", "W_skip"), JumpReLUSkipTranscoder),
    ],
)
def test_each_kind_is_the_saelens_class_and_follows_the_tracers_formula(model, tmp_path, extras, kind):
    layers = [
        {k: w[k] for k in ("W_enc", "b_enc", "W_dec", "b_dec", *extras)}
        for w in with_extras(own_neurons(model))
    ]
    coder, w = load_transcoders(write_tracer(tmp_path, layers), model)[1], layers[1]
    x = torch.randn(50, len(w["b_dec"]), generator=torch.Generator().manual_seed(0))
    pre = x @ w["W_enc"] + w["b_enc"]
    active = pre * (pre > w.get("threshold", 0))
    expected = active @ w["W_dec"] + w["b_dec"] + (x @ w["W_skip"].T if "W_skip" in w else 0)
    assert type(coder) is kind
    assert not any(p.requires_grad for p in coder.parameters())
    torch.testing.assert_close(reconstruct(coder, x), (expected, active))
    torch.testing.assert_close(coder(x), expected)


def test_every_layout_gives_the_same_set_and_fingerprint(model, tmp_path):
    layers = with_extras(own_neurons(model))
    save_transcoders(tmp_path / "ours", layers, {})
    for i, weights in enumerate(layers):
        write_gemma_scope_2(tmp_path / "listed" / f"{i}" / "params.safetensors", weights)
    (tmp_path / "listed" / "config.yaml").write_text(
        f"{CONFIG}transcoders: {[f'{i}/params.safetensors' for i in range(3)]}"
    )
    write_tracer(tmp_path / "tracer", layers)
    write_saelens(tmp_path / "saelens", layers)
    loaded = [load_transcoders(tmp_path / name, model) for name in ("ours", "listed", "tracer", "saelens")]
    for transcoders in loaded:
        assert_holds(transcoders, layers)
    assert len({transcoders.fingerprint for transcoders in loaded}) == 1
    assert_holds([SAE.load_from_disk(tmp_path / "ours" / f"layer_{i}") for i in range(3)], layers)


def test_fingerprint_follows_weights_and_input_but_not_number_type(model):
    def fingerprint(layers, reads="gained", on=model):
        return TranscoderSet(on, layers.__getitem__, name="any", reads=reads).fingerprint

    layers, changed = own_neurons(model), own_neurons(model)
    changed[2]["W_dec"][3, 5] += 1e-3
    assert fingerprint(layers) == fingerprint(layers, on=relu_model(dtype="bfloat16"))
    assert (
        len({fingerprint(x) for x in (layers, changed, layers[::-1])} | {fingerprint(layers, "residual")})
        == 4
    )


def test_a_bias_taken_off_the_input_is_folded(model, tmp_path):
    layers = own_neurons(model)
    shifted = [w | {"b_enc": w["b_enc"] + w["b_dec"] @ w["W_enc"]} for w in layers]
    loaded = load_transcoders(write_saelens(tmp_path, shifted, apply_b_dec_to_input=True), model)
    torch.testing.assert_close(loaded[0].b_enc, layers[0]["b_enc"])


@pytest.mark.parametrize("truth", ["gained", "normalised"])
@pytest.mark.parametrize("hook", ["mlp.hook_in", "ln2.hook_normalized", "hook_resid_mid", "unheard_of"])
def test_the_true_input_is_found_whatever_the_label(model, tmp_path, caplog, truth, hook):
    folder = write_tracer(tmp_path, own_neurons(model, truth), CONFIG.replace("mlp.hook_in", hook))
    loaded = load_transcoders(folder, model)
    assert loaded.reads == truth
    assert loaded.fit.explained == pytest.approx([1, 1, 1], abs=1e-6)
    assert all(5 < l0 < 35 for l0 in loaded.fit.l0)
    (line,) = caplog.messages
    labelled_right = (truth, hook) in [("gained", "mlp.hook_in"), ("normalised", "ln2.hook_normalized")]
    assert ("declared" not in line) == labelled_right
    assert "explains 100%" in line


def test_a_given_input_is_obeyed(model, tmp_path):
    loaded = load_transcoders(write_tracer(tmp_path, own_neurons(model)), model, reads="normalised")
    assert loaded.reads == "normalised"
    assert max(loaded.fit.explained) < 0.99
    with pytest.raises(InputError, match="choose from: residual, normalised, gained"):
        load_transcoders(tmp_path, model, reads="normalized")


def test_the_random_reference_set_needs_the_keyword_and_keeps_its_label():
    model = load_model(REFERENCE / "model", dtype="float32")
    with pytest.raises(ModelError, match=r"do not reconstruct.*min_explained=None"):
        load_transcoders(REFERENCE / "transcoders", model)
    loaded = load_transcoders(REFERENCE / "transcoders", model, min_explained=None)
    assert loaded.reads == "gained"
    assert torch.equal(
        loaded[2].W_enc.T, load_file(REFERENCE / "transcoders" / "layer_2.safetensors")["W_enc"]
    )


def test_a_set_for_other_weights_of_the_same_shape_is_refused(model, tmp_path):
    layers = own_neurons(model)
    with pytest.raises(ModelError, match="do not reconstruct"):
        load_transcoders(write_tracer(tmp_path, layers[1:] + layers[:1]), model)


def refusal(source, model):
    with pytest.raises(ModelError) as caught:
        load_transcoders(source, model, min_explained=None)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            lambda w: w | {"W_dec": w["W_dec"].index_fill(0, torch.tensor(7), torch.nan)},
            "W_dec is empty or not finite",
        ),
        (lambda w: w | {"b_enc": w["b_enc"] - torch.inf}, "b_enc is empty or not finite"),
        (lambda w: w | {"b_dec": torch.zeros(32)}, "a model of width 32, not 24"),
        (lambda w: w | {"W_enc": w["W_enc"].T}, "W_enc has shape (40, 24), not (24, 40)"),
        (lambda w: w | {"W_dec": torch.zeros(40, 2, 24)}, "cross-layer"),
        (lambda w: w | {"log_thresholds": torch.zeros(40)}, "holds log_thresholds"),
        (lambda w: {k: w[k] for k in w if k != "b_enc"}, "lacks b_enc"),
    ],
)
def test_bad_weights_are_refused_with_their_layer(model, tmp_path, change, cause):
    layers = own_neurons(model)
    message = refusal(write_tracer(tmp_path, [layers[0], change(layers[1]), layers[2]]), model)
    assert cause in message
    assert "layer 1" in message


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("layer_1.safetensors", None, "layer 1 is missing"),
        ("layer_2.safetensors", None, "they have 2 layers, and GPT2LMHeadModel has 3"),
        ("layer_2.safetensors", "cut short", "can't read"),
        ("config.yaml", None, "not a folder with"),
        ("config.yaml", "model_kind: [", "can't read"),
        ("config.yaml", "", "can't read"),
        ("config.yaml", "model_kind: cross_layer_transcoder", "cross-layer"),
        ("config.yaml", f"{CONFIG}activation: topk", "needs `k`"),
        ("config.yaml", f"{CONFIG}activation: topk\nk: 41", "k is 41, and it has 40 features"),
        ("config.yaml", f"{CONFIG}activation: gelu", "their activation is 'gelu'"),
        ("config.yaml", f"{CONFIG}transcoders: one.npz", "must list one file for each layer"),
    ],
)
def test_bad_folders_are_refused(model, tmp_path, file, text, cause):
    write_tracer(tmp_path, own_neurons(model))
    (tmp_path / file).unlink()
    if text is not None:
        (tmp_path / file).write_text(text)
    assert cause in refusal(tmp_path, model)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"architecture": "topk"}, "'topk' autoencoder"), ({"normalize_activations": "layer_norm"}, "rescales")],
)
def test_saelens_folders_that_are_not_linear_are_refused(model, tmp_path, changes, cause):
    assert cause in refusal(write_saelens(tmp_path, own_neurons(model), **changes), model)


def test_two_transcoders_for_a_layer_and_a_newer_format_are_refused(model, tmp_path):
    save_transcoders(tmp_path, own_neurons(model), {"format": 2})
    assert "has format 2" in refusal(tmp_path, model)
    (tmp_path / "transcoders.json").unlink()
    shutil.copytree(tmp_path / "layer_1", tmp_path / "layer_1_wide")
    assert "both for layer 1" in refusal(tmp_path, model)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("./nowhere", "no such folder"),
        ("nowhere", "or a SAELens release"),
        ("gpt2-small-res-jb", "autoencoders"),
        ("mntss-gemma-2-2b-2.5m-clt-as-per-layer", "cross-layer"),
        ("gemma-scope-2-1b-it-transcoders-all", ":PATTERN"),
        ("mwhanna-qwen3-8b-transcoders", "they have 36 layers"),
    ],
)
def test_names_are_refused_with_no_download(model, source, cause):
    assert cause in refusal(source, model)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    "Serves `tmp_path/owner/name` as a repository on the hub, and lists what was fetched."
    fetched = []

    def download(repo_id, filename, revision=None, **_):
        fetched.append((filename, revision))
        return str((tmp_path / repo_id / filename).resolve(strict=True))

    def listing(repo_id, revision=None):
        return [path.relative_to(tmp_path / repo_id).as_posix() for path in (tmp_path / repo_id).rglob("*.*")]

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", listing)
    monkeypatch.setattr(pretrained_sae_loaders, "hf_hub_download", download)
    return fetched


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    "Gives a repository's folder in an empty Hugging Face cache. Any request fails the test."

    def request(*args, **options):
        pytest.fail("asked the hub")

    def snapshot(repository):
        root = tmp_path / f"models--{repository.replace('/', '--')}"
        (root / "refs").mkdir(parents=True)
        (root / "refs/main").write_text("0" * 40)
        return root / "snapshots" / ("0" * 40)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", request)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", request)
    monkeypatch.setattr("sae_lens.SAE.from_pretrained", request)
    return snapshot


def test_a_cached_repository_loads_with_no_request_unless_a_layer_is_missing(model, hub_cache):
    folder = write_tracer(hub_cache("owner/name") / "narrow", layers := own_neurons(model))
    assert_holds(load_transcoders("owner/name/narrow", model), layers)
    (folder / "layer_2.safetensors").unlink()
    with pytest.raises(pytest.fail.Exception, match="asked the hub"):
        load_transcoders("owner/name/narrow", model)


@pytest.mark.parametrize(
    ("source", "loader"),
    [
        ("mwhanna-qwen3-0.6b-transcoders-lowl0", "mwhanna_transcoder"),
        ("gemma-scope-2b-pt-transcoders", "gemma_2_transcoder"),
        ("gemma-scope-2-1b-it-transcoders-all:*_16k_l0_small", "gemma_3"),
    ],
)
def test_a_cached_release_is_read_with_no_request_as_saelens_reads_it(
    source, loader, model, hub_cache, monkeypatch
):
    name, _, pattern = source.partition(":")
    release = get_pretrained_saes_directory()[name]
    [path] = [
        p
        for i, p in release.saes_map.items()
        if fnmatchcase(i, pattern or "*") and re.search(r"layer_0(?!\d)", p)
    ]
    weights, file = with_extras(own_neurons(model))[0], hub_cache(release.repo_id) / path
    skip, threshold = weights.pop("W_skip"), weights.pop("threshold")
    (file.parent if loader == "mwhanna_transcoder" else file).mkdir(parents=True)
    if loader == "mwhanna_transcoder":
        stored = weights | {"W_enc": weights["W_enc"].T}
    elif loader == "gemma_3":
        stored = {key.lower(): w for key, w in weights.items()}
        stored, file = (
            stored | {"threshold": threshold, "affine_skip_connection": skip},
            file / "params.safetensors",
        )
    else:
        np.savez(
            file := file / "params.npz",
            threshold=threshold.numpy(),
            **{k: w.numpy() for k, w in weights.items()},
        )
    if file.suffix == ".safetensors":
        save_file({key: w.contiguous() for key, w in stored.items()}, file)
    ours = find_transcoders(source).read(0)

    def download(repo_id, filename, subfolder="", **_):
        assert file.as_posix().endswith(Path(subfolder, filename).as_posix())
        return str(file)

    monkeypatch.setattr(pretrained_sae_loaders, "hf_hub_download", download)
    monkeypatch.setattr(
        pretrained_sae_loaders, f"get_{loader}_config_from_hf", lambda *_: {"dtype": "float32"}
    )
    _, theirs, _ = pretrained_sae_loaders.NAMED_PRETRAINED_SAE_LOADERS[loader](release.repo_id, path)
    torch.testing.assert_close(dict(ours), theirs)


def test_a_folder_of_a_hub_repository_at_a_revision(model, tmp_path, hub):
    layers = own_neurons(model)
    write_tracer(tmp_path / "owner/name/narrow", layers)
    write_tracer(tmp_path / "owner/name", layers[:2])
    assert_holds(load_transcoders("owner/name/narrow@v2", model), layers)
    assert hub == [("narrow/config.yaml", "v2"), *((f"narrow/layer_{i}.safetensors", "v2") for i in range(3))]
    hub.clear()
    assert "they have 2 layers" in refusal("owner/name", model)
    assert hub == [("config.yaml", None)]
    assert "can't read config.yaml from owner/other on the hub" in refusal("owner/other", model)


def test_a_list_of_gemma_scope_files(model, tmp_path, hub):
    layers = [{k: w[k] for k in w if k != "W_skip"} for w in with_extras(own_neurons(model, "normalised"))]
    files = [f"hf://maker/scope/{i}.npz?revision=abc" for i in range(3)]
    write_tracer(tmp_path / "owner/name", [], f"model_kind: transcoder_set\ntranscoders: {files}")
    (tmp_path / "maker/scope").mkdir(parents=True)
    for i, weights in enumerate(layers):
        np.savez(tmp_path / f"maker/scope/{i}.npz", **{name: w.numpy() for name, w in weights.items()})
    loaded = load_transcoders("owner/name", model)
    assert_holds(loaded, layers)
    assert loaded.reads == "normalised"
    assert hub[1:] == [(f"{i}.npz", "abc") for i in range(3)]


@pytest.mark.filterwarnings("ignore:(?s).*model_from_pretrained_kwargs")
def test_a_named_release_goes_through_saelens(tmp_path, hub):
    deep = load_model(random_hf("gpt2", activation_function="relu", n_layer=28))
    layers = own_neurons(deep)
    folder = write_tracer(tmp_path / "mwhanna/qwen3-0.6b-transcoders-lowl0", layers, "model_name: tiny")
    (folder / "wandb-config.yaml").write_text(
        "{d_model: {value: 24}, d_feature: {value: 40}, batch_size: {value: 8}}"
    )
    loaded = load_transcoders("mwhanna-qwen3-0.6b-transcoders-lowl0", deep)
    assert_holds(loaded, layers)
    assert loaded.reads == "gained"


def test_the_gemma_scope_releases_are_complete_sets():
    first = find_transcoders("gemma-scope-2b-pt-transcoders")
    second = find_transcoders("gemma-scope-2-270m-it-transcoders-all:*_16k_l0_small_affine")
    assert (first.depth, first.reads, second.depth, second.reads) == (26, "normalised", 18, "gained")


@pytest.mark.parametrize(("room", "reads"), [(3, [0, 1, 2]), (1, [0, 1, 2, 1, 2]), (0, [0, 1, 2, 0, 1, 2])])
def test_layers_are_read_lazily_and_kept_within_the_budget(model, monkeypatch, room, reads):
    layers, seen = own_neurons(model), []
    monkeypatch.setattr(sets, "_KEPT_BYTES", room * sum(w.nbytes for w in layers[0].values()))
    lazy = TranscoderSet(model, lambda i: seen.append(i) or layers[i], name="lazy", reads="gained")
    assert not seen
    for layer in (0, 0, 1, 1, 2, 2, 0, 1, 2):
        assert torch.equal(lazy[layer].W_dec, layers[layer]["W_dec"])
    assert len(lazy.fingerprint) == 16
    assert seen == reads


def test_a_file_that_changes_under_a_large_set_is_noticed(model, tmp_path, monkeypatch):
    monkeypatch.setattr(sets, "_KEPT_BYTES", 0)
    loaded = load_transcoders(write_tracer(tmp_path, own_neurons(model)), model)
    write_tracer(tmp_path, own_neurons(model)[::-1])
    with pytest.raises(ModelError, match="layer 0: it has changed"):
        loaded[0]


def test_a_set_serves_only_the_weights_and_type_that_it_was_loaded_for(model, tmp_path):
    half = relu_model(dtype="bfloat16")
    loaded = load_transcoders(write_tracer(tmp_path, own_neurons(model)), half)
    assert loaded[0].W_enc.dtype == torch.bfloat16
    assert min(loaded.fit.explained) > 0.999
    loaded.require_model(relu_model(dtype="bfloat16"))
    with pytest.raises(ModelError, match="another dtype"):
        loaded.require_model(model)
    with pytest.raises(ModelError, match="another revision"):
        loaded.require_model(load_model(random_hf("gpt2"), dtype="bfloat16"))


SPARSIFY = {"activation": "topk", "num_latents": 40, "k": 12, "skip_connection": True, "transcode": True}


def with_skip(model):
    layers = with_extras(own_neurons(model))
    return [{name: weight for name, weight in layer.items() if name != "threshold"} for layer in layers]


def write_sparsify(folder, layers, config=SPARSIFY, name="layers.{}.mlp"):
    for number, weights in enumerate(layers):
        part = folder / name.format(number)
        part.mkdir(parents=True)
        (part / "cfg.json").write_text(json.dumps(config))
        tensors = {"encoder.weight": weights["W_enc"].T.contiguous(), "encoder.bias": weights["b_enc"]}
        tensors |= {key: weights[key] for key in ("W_dec", "b_dec", "W_skip")}
        save_file(tensors, part / "sae.safetensors")
    return folder


def write_top_k(layout, folder, layers, k):
    if layout == "circuit-tracer":
        return write_tracer(folder, layers, f"{CONFIG}activation: topk\nk: {k}")
    config = SPARSIFY | {"k": k}
    if layout == "early sparsify":
        del config["transcode"], config["activation"]
    return write_sparsify(folder, layers, config)


@pytest.mark.parametrize("k", [5, 36])  # of 40, so that the second reaches negative features
@pytest.mark.parametrize("layout", ["circuit-tracer", "sparsify", "early sparsify"])
def test_a_top_k_set_follows_its_librarys_formula_and_conserves(model, tmp_path, layout, k):
    layers = with_skip(model)
    loaded = load_transcoders(write_top_k(layout, tmp_path, layers, k), model, min_explained=None)
    weights = layers[1]
    x = torch.randn(50, 24, generator=torch.Generator().manual_seed(0))
    shifted = x - weights["b_dec"] if layout == "early sparsify" else x
    pre = shifted @ weights["W_enc"] + weights["b_enc"]
    active = pre * (pre >= pre.sort(descending=True).values[:, k - 1, None])
    if layout != "circuit-tracer":
        active = active.relu()
    assert type(loaded[1]) is SkipTranscoder
    assert torch.equal(loaded[1].W_dec, weights["W_dec"])
    torch.testing.assert_close(loaded[1].encode(x), active)
    expected = active @ weights["W_dec"] + weights["b_dec"] + x @ weights["W_skip"].T
    torch.testing.assert_close(loaded[1](x), expected)
    assert max(loaded.fit.l0) <= k

    method = Method(basis="transcoders", graph="feature", view="unit", nodes=8, target="response")
    traced = trace(model, answered(random_ids(20)), method, transcoders=loaded)
    assert traced.credit.gap < 1e-4
    assert len(traced.graph.edges)


def test_k_is_in_the_fingerprint_and_is_exact_in_bfloat16(model, tmp_path):
    def load(layout, k):
        folder = write_top_k(layout, tmp_path / f"{layout}{k}", with_skip(model), k)
        return load_transcoders(folder, model, min_explained=None)

    loaded = [load("sparsify", 30), load("sparsify", 31), load("circuit-tracer", 30)]
    assert len({transcoders.fingerprint for transcoders in loaded}) == 3

    wide = {"W_enc": torch.zeros(24, 300), "b_enc": torch.ones(300), "W_dec": torch.zeros(300, 24)}
    wide |= {"b_dec": torch.zeros(24), "k": torch.tensor(257)}  # bfloat16 would round it to 256
    half = TranscoderSet(relu_model(dtype="bfloat16"), lambda _: wide, name="wide", reads="gained")
    assert half[0].encode(torch.zeros(1, 24, dtype=torch.bfloat16)).count_nonzero() == 257
    with pytest.raises(ModelError, match="top-k"):
        save_transcoders(tmp_path / "ours", [wide], {})


@pytest.mark.parametrize(
    ("changes", "name", "cause"),
    [
        ({"transcode": False}, "layers.{}.mlp", "autoencoder"),
        ({"activation": "groupmax"}, "layers.{}.mlp", "by group"),
        ({"k": "12"}, "layers.{}.mlp", "needs `k`"),
        ({}, "layers.{}.self_attn", "not on the MLPs"),
    ],
)
def test_other_sparsify_sets_are_refused(model, tmp_path, changes, name, cause):
    assert cause in refusal(write_sparsify(tmp_path, with_skip(model), SPARSIFY | changes, name), model)


def test_a_sparsify_repository_on_the_hub(model, tmp_path, hub):
    layers = with_skip(model)
    write_sparsify(tmp_path / "owner/name", layers, name="h.{}.mlp")
    assert_holds(load_transcoders("owner/name", model), layers)
    assert len(hub) == 6


def test_a_cached_sparsify_repository_loads_with_no_request(model, hub_cache):
    layers = with_skip(model)
    write_sparsify(hub_cache("owner/name"), layers)
    assert_holds(load_transcoders("owner/name", model), layers)
