"""Versions of adapters that come and go in a model that is already loaded."""

import shutil

import peft
import pytest
import torch

from endpoint.errors import RequestError, SetupError
from tests import lora, tiny
from tests.model.adapters.test_single import IDS, assert_close, load, logits, needs_cpu_quantization

KINDS = {
    "plain": {},
    "other": {},
    "narrow": {"r": 2, "target_modules": ["q_proj", "down_proj"]},
    "embedding": {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
    "copies": {"modules_to_save": ["lm_head", "embed_tokens", "input_layernorm"], "bias": "all"},
    "wide": {"r": 128, "strength": 0.02},
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    model = tiny.make_model(tie_word_embeddings=True, attention_bias=True)
    return tiny.save(tmp_path_factory.mktemp("base"), model)


@pytest.fixture(scope="module")
def saved(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return {name: lora.save(folder / name, base, seed, **KINDS[name]) for seed, name in enumerate(KINDS)}


@pytest.fixture(scope="module")
def expected(base, saved):
    models = {name: lora.reference(base, path) for name, path in saved.items()}
    return {name: logits(model) for name, model in (models | {"base": lora.load_base(base)}).items()}


def through(loaded, *keys):
    with loaded.adapters.applied(keys):
        return logits(loaded.model, IDS.expand(len(keys), -1))


def answer(loaded, name=None):
    with loaded.adapters.lease(name) as lease:
        return through(loaded, lease.key)


def structure(loaded):
    return [(name, type(module)) for name, module in loaded.model.named_modules()]


@pytest.mark.parametrize("packed", [False, True])
def test_a_model_that_started_bare_takes_every_kind_of_lora_and_ends_bare(base, saved, expected, packed):
    loaded = load(base, native="on" if packed else "off")
    bare = structure(loaded)
    for name, path in saved.items():
        loaded.adapters.load(name, path)
    leases = [loaded.adapters.lease(name) for name in expected]
    for lease in leases:
        if lease.name != "base":
            loaded.adapters.unload(lease.name)
    while leases:
        found = through(loaded, *(lease.key for lease in leases))
        assert_close(found, torch.cat([expected[lease.name] for lease in leases]))
        leases.pop(0).release()
    assert (structure(loaded), loaded.adapters.keys) == (bare, ("base",))


@needs_cpu_quantization
@pytest.mark.parametrize("quantization", ["4bit", "8bit"])
def test_a_quantized_model_takes_one(base, saved, quantization):
    loaded = load(base, quantization=quantization)
    loaded.adapters.load("a", saved["plain"])
    assert_close(answer(loaded, "a"), logits(lora.reference(base, saved["plain"], quantization=quantization)))


def test_a_lease_keeps_its_version_and_the_last_one_frees_it(saved, expected):
    loaded = load(saved["plain"])
    adapters = loaded.adapters
    first, second = adapters.lease(None), adapters.lease("default")
    fingerprint = adapters.load("default", saved["other"])
    assert fingerprint == load(saved["other"]).fingerprints["default"] != first.fingerprint
    assert adapters.info()["adapter_fingerprints"]["default"] == fingerprint
    assert adapters.info()["adapter_sources"] == {"default": saved["other"]}
    assert_close(answer(loaded), expected["other"])
    first.release()
    first.release()
    assert_close(through(loaded, second.key), expected["plain"])
    second.release()
    with pytest.raises(RuntimeError, match="not in the model"):
        through(loaded, second.key)
    assert_close(logits(loaded.model), expected["other"])


def test_files_that_change_after_the_load_change_nothing(base, saved, expected, tmp_path):
    folder = shutil.copytree(saved["copies"], tmp_path / "live")
    loaded = load(base)
    loaded.adapters.load("a", str(folder))
    file = folder / "adapter_model.safetensors"
    with file.open("r+b") as opened:
        opened.write(bytes(file.stat().st_size))
    assert_close(answer(loaded, "a"), expected["copies"])


def overflowing(folder, base):
    lora.edit_tensors(
        lora.save(folder, base), lambda saved: {key: each * 1e30 for key, each in saved.items()}
    )


def with_more_tokens(folder, base):
    model = lora.load_base(base)
    model.resize_token_embeddings(512, mean_resizing=False)
    lora.train(model, modules_to_save=["lm_head"]).save_pretrained(folder)


def for_a_deeper_model(folder, base):
    lora.train(tiny.make_model(num_hidden_layers=3), target_modules=["q_proj"]).save_pretrained(folder)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda folder, base: None, "adapter_config.json"),
        (overflowing, "overflow"),
        (with_more_tokens, "cannot grow"),
        (for_a_deeper_model, "model.layers.2.self_attn.q_proj, which this model lacks"),
        (lambda folder, base: lora.save(folder, base, use_dora=True), "restart"),
        (lambda folder, base: lora.edit_json(lora.save(folder, base), r=16), "rank 16"),
    ],
)
def test_a_refused_adapter_leaves_the_old_one_serving(base, saved, expected, tmp_path, write, message):
    loaded = load(saved["narrow"])
    before = (structure(loaded), loaded.adapters.info(), loaded.adapters.keys)
    write(str(tmp_path), base)
    for name in ("default", "new"):
        with pytest.raises(RequestError, match=f"lora_path: .*{message}"):
            loaded.adapters.load(name, str(tmp_path))
    assert (structure(loaded), loaded.adapters.info(), loaded.adapters.keys) == before
    assert_close(answer(loaded), expected["narrow"])


def test_names(saved):
    adapters = load(saved["plain"], adapters={"ab": saved["narrow"], "AB": saved["other"]}).adapters
    adapters.load("v1", saved["other"])
    adapters.load("V1", saved["narrow"])
    assert adapters.names == ("default", "ab", "AB", "v1", "base")
    assert [adapters.find(name) for name in ("V1", "Base", "AB", "aB", "v2")] == [
        "v1",
        "base",
        "AB",
        None,
        None,
    ]
    adapters.unload("V1")
    adapters.unload("AB")
    for name in ("v1", "V1", "AB"):
        with pytest.raises(RequestError, match="was unloaded") as refusal:
            adapters.lease(name)
        assert refusal.value.code == "model_not_found"
    assert not adapters.was_unloaded("v2")
    adapters.load("v1", saved["other"])
    assert not adapters.was_unloaded("v1")
    for name in ("base", "default", "v2"):
        with pytest.raises(RequestError, match="lora_name"):
            adapters.unload(name)
    for name in ("BASE", "", "a\nb", None):
        with pytest.raises(RequestError, match="lora_name"):
            adapters.load(name, saved["other"])


@pytest.mark.parametrize(
    "make_config",
    [
        lambda: peft.LoraConfig(use_dora=True, target_modules=["q_proj", "up_proj"], task_type="CAUSAL_LM"),
        lambda: peft.PromptTuningConfig(num_virtual_tokens=4, task_type="CAUSAL_LM"),
    ],
    ids=["dora", "prompt tuning"],
)
def test_an_adapter_that_peft_runs_is_replaced_by_its_like(base, saved, tmp_path, make_config):
    paths = [lora.save(tmp_path / str(seed), base, seed, config=make_config()) for seed in range(3)]
    loaded = load(paths[0])
    sizes = []
    for old, new in zip(paths, [*paths[1:], paths[0]], strict=True):
        with loaded.adapters.lease(None) as lease:
            # The model thread loads in this mode, and `check` and the garbage collector switch outside it.
            with torch.inference_mode():
                loaded.adapters.load("default", new)
            assert_close(through(loaded, lease.key), logits(lora.reference(base, old)))
        assert_close(answer(loaded), logits(lora.reference(base, new)))
        sizes.append(sum(each.numel() for each in loaded.model.parameters()))
    assert len(set(sizes)) == 1
    with pytest.raises(SetupError, match=r"differs in its adapter_config\.json"):
        loaded.adapters.load("default", saved["plain"])
