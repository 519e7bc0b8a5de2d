"""Several adapters over one base."""

import hashlib
import json
import shutil

import pytest
import torch
import transformers
from accelerate import dispatch_model

from endpoint.errors import RequestError, SetupError
from endpoint.model import compat
from endpoint.model.adapters.installed import InstalledAdapters
from endpoint.model.adapters.saved import read_adapter
from endpoint.model.plan import plan_load
from endpoint.model.sources import find_source
from endpoint.settings import Settings
from tests import lora, tiny
from tests.model.adapters.test_single import assert_close, load, logits, needs_cpu_quantization, served

ROWS = ["a", "base", "b", "c", "a", "wide"]
BATCH = torch.randint(3, 300, (len(ROWS), 7), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def adapters(tiny_folder, tmp_path_factory):
    options = {
        "a": {},
        "b": {"r": 2, "target_modules": ["q_proj", "down_proj", "embed_tokens"]},
        "c": {"r": 8, "modules_to_save": ["lm_head"]},
        "wide": {"r": 128, "strength": 0.02},
    }
    return {
        name: lora.save(tmp_path_factory.mktemp(name), tiny_folder, seed, **options[name])
        for seed, name in enumerate(options)
    }


def alone(base, adapters, rows=ROWS, **options):
    models = {name: lora.reference(base, path, **options) for name, path in adapters.items()}
    models["base"] = lora.load_base(base, **options)
    return torch.cat([logits(models[name], BATCH[row : row + 1]) for row, name in enumerate(rows)])


def mixed(loaded, rows=ROWS):
    with loaded.adapters.applied(rows):
        return logits(loaded.model, BATCH[: len(rows)])


@pytest.mark.parametrize(
    ("quantization", "device"),
    [
        ("none", "cpu"),
        pytest.param("4bit", "cpu", marks=needs_cpu_quantization),
        pytest.param("none", "cuda:0", marks=pytest.mark.gpu),
        pytest.param("4bit", "cuda:0", marks=pytest.mark.gpu),
    ],
)
def test_mixed_rows_equal_alone_also_after_a_failure(tiny_folder, adapters, quantization, device):
    loaded = load(tiny_folder, adapters=adapters, quantization=quantization, device=device, dtype="float32")
    expected = alone(tiny_folder, adapters, quantization=quantization, device=device)
    assert loaded.adapters.mixable
    assert_close(mixed(loaded), expected)

    def fail(*_):
        raise MemoryError

    hook = loaded.model.model.layers[1].register_forward_hook(fail)
    with pytest.raises(MemoryError):
        mixed(loaded, ROWS[::-1])
    hook.remove()
    assert_close(logits(loaded.model, BATCH[1:2]), expected[1:2])
    assert_close(mixed(loaded), expected)
    for row, name in enumerate(ROWS):
        assert_close(served(loaded, name, BATCH[row : row + 1]), expected[row : row + 1])


def test_regex_patterns_give_pefts_numbers_beside_another_lora(tiny_folder, adapters, tmp_path):
    ranks = {r"layers\.0\..*\.[qk]_proj": 2, r"^model\.layers\.1\.mlp\.(up|down)_proj": 6, "v_proj": 3}
    alphas = {r".*\.1\.self_attn\..*": 40, r"^model\.layers\.\d+\.mlp\.gate_proj": 1, "^o_proj": 99}
    pair = {
        "a": adapters["a"],
        "b": lora.save(tmp_path, tiny_folder, rank_pattern=ranks, alpha_pattern=alphas),
    }
    assert_close(mixed(load(tiny_folder, adapters=pair), ROWS[:3]), alone(tiny_folder, pair, ROWS[:3]))


@pytest.mark.parametrize(
    "leftover",
    [
        {"corda_config": {"corda_method": "kpm"}},
        {"loftq_config": {"loftq_bits": 4, "loftq_iter": 1}},
        {"lora_ga_config": {"direction": "ArB2r"}},
        {"ensure_weight_tying": True},
        {"trainable_token_indices": [3, 4]},
        {"use_qalora": True},
    ],
    ids=lambda leftover: next(iter(leftover)),
)
def test_leftover_config_is_judged_by_the_tensors(tiny_folder, adapters, tmp_path, leftover):
    folder = shutil.copytree(adapters["a"], tmp_path / "a")
    lora.edit_json(folder, **leftover)
    loaded = load(tiny_folder, adapters={"a": str(folder), "b": adapters["b"]})
    assert_close(
        mixed(loaded, ROWS[:3]), alone(tiny_folder, {name: adapters[name] for name in "ab"}, ROWS[:3])
    )
    # State files hold digests, which cover the leftovers too.
    saved = read_adapter(find_source(str(folder)))
    assert leftover.items() <= saved.options.items()
    data = (folder / "adapter_model.safetensors").read_bytes() + json.dumps(
        saved.options, sort_keys=True
    ).encode()
    assert saved.read().digest == hashlib.sha256(data).hexdigest()


@pytest.mark.skipif(compat.OLD_STACK, reason="its peft has no ensure_weight_tying")
@pytest.mark.parametrize(
    "options", [{"target_modules": ["q_proj", "embed_tokens"]}, {"modules_to_save": ["embed_tokens"]}]
)
def test_a_tie_that_is_in_effect_gives_pefts_numbers(tmp_path, options):
    base = tiny.save(tmp_path / "base", tiny.make_model(tie_word_embeddings=True))
    adapter = lora.save(tmp_path / "adapter", base, ensure_weight_tying=True, **options)
    assert_close(served(load(adapter)), logits(lora.reference(base, adapter)))


def test_rows_that_do_not_match_the_batch_raise(tiny_folder, adapters):
    loaded = load(tiny_folder, adapters=adapters)
    with pytest.raises(RuntimeError, match="2 rows"), loaded.adapters.applied(["a", "b"]):
        logits(loaded.model, BATCH)


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [("gpt2", {}), ("opt", {"ffn_dim": 128, "word_embed_proj_dim": 64}), ("qwen3", {}), ("gemma2", {})],
)
def test_other_architectures_mix(tmp_path, model_type, overrides):
    base = tiny.save(tmp_path / "base", tiny.make_model(model_type, **overrides))
    adapters = {name: lora.save(tmp_path / name, base, seed) for seed, name in enumerate("ab")}
    assert_close(mixed(load(base, adapters=adapters), ROWS[:3]), alone(base, adapters, ROWS[:3]))


def test_a_lora_on_experts_is_right_and_mixes_where_they_are_stacked(tmp_path):
    base = tiny.save(tmp_path / "base", tiny.make_model("mixtral", num_local_experts=2))
    adapters = {"a": lora.save(tmp_path / "a", base, target_modules=["q_proj", "w1", "w2", "w3"])}
    loaded = load(base, adapters=adapters)
    assert loaded.adapters.mixable != compat.OLD_STACK
    rows = ["a", "a" if compat.OLD_STACK else "base"]
    assert_close(mixed(loaded, rows), alone(base, adapters, rows))


def test_dora_beside_a_lora_runs_one_at_a_time(tiny_folder, adapters, tmp_path):
    both = {
        "a": adapters["a"],
        "c": adapters["c"],
        "dora": lora.save(tmp_path, tiny_folder, 9, use_dora=True),
    }
    loaded = load(tiny_folder, adapters=both)
    rows = ["dora", "base", "c", "a", "base", "dora"]
    found = [served(loaded, name, BATCH[row : row + 1]) for row, name in enumerate(rows)]
    assert_close(torch.cat(found), alone(tiny_folder, both, rows))
    with pytest.raises(RuntimeError, match="cannot share a batch"):
        mixed(loaded, ["a", "dora"])
    with pytest.raises(IndexError), loaded.adapters.applied(["a"]):
        logits(loaded.model, torch.tensor([[10**6]]))
    assert_close(logits(loaded.model, BATCH[1:2]), found[1])


def test_a_model_under_accelerates_hooks_mixes(tiny_folder, adapters, tmp_path):
    places = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"), "cpu")
    places |= {"model.layers.0": "cpu", "model.layers.1": "disk"}
    model = dispatch_model(lora.load_base(tiny_folder), places, main_device="cpu", offload_dir=tmp_path)
    saved = plan_load(tiny_folder, Settings(adapters=adapters)).adapters
    weights = {name: adapter.read() for name, adapter in saved.items()}
    attached = InstalledAdapters(model, weights, "base", takes_images=False)
    with attached.applied(ROWS):
        assert_close(logits(model, BATCH), alone(tiny_folder, adapters))


@pytest.mark.gpu
def test_a_model_spread_over_gpus_mixes(tiny_folder, adapters):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    loaded = load(tiny_folder, adapters=adapters, device="balanced")
    assert len(loaded.facts["devices"]) > 1
    assert_close(mixed(loaded).cpu(), alone(tiny_folder, adapters), 2e-3)


def test_names(tiny_folder, adapters):
    loaded = load(adapters["a"], adapters={"b": adapters["b"]})
    assert (loaded.adapters.resolve(None), loaded.adapters.names) == ("default", ("default", "b", "base"))
    with pytest.raises(RequestError, match=r"adapter_id.*default, b, base"):
        loaded.adapters.resolve(adapters["c"])
    for name in ("base", "default"):
        with pytest.raises(SetupError, match="is taken"):
            load(adapters["a"], adapters={name: adapters["b"]})
    with pytest.raises(SetupError, match=r"adapter_config\.json"):
        load(tiny_folder, adapters={"a": tiny_folder})


def test_an_adapter_with_other_prompts_is_refused(tiny_folder, tmp_path):
    adapters = {"a": lora.save(tmp_path, tiny_folder)}
    tokenizer = tiny.make_tokenizer("{{ messages[0].content }}")
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(SetupError, match="another chat template"):
        load(tiny_folder, adapters=adapters)
    assert load(tiny_folder, adapters=adapters, chat_template=tiny.CHATML).adapters.names == ("a", "base")
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(SetupError, match="<new>"):
        load(tiny_folder, adapters=adapters, chat_template=tiny.CHATML)


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llava")
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    vision = transformers.CLIPVisionConfig(
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=16,
        patch_size=8,
    )
    text = tiny.make_model(vocab_size=len(tokenizer)).config
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=text, image_token_index=len(tokenizer) - 1
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    transformers.LlavaProcessor(images, tokenizer, patch_size=8).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("quantization", ["none", pytest.param("4bit", marks=needs_cpu_quantization)])
def test_an_image_model_takes_adapters(llava, tmp_path, quantization):
    options = {"auto_class": transformers.AutoModelForImageTextToText}
    adapters = {name: str(tmp_path / name) for name in "ab"}
    for seed, targets in enumerate([["q_proj", "v_proj", "linear_1"], ["fc1"]]):
        trained = lora.train(lora.load_base(llava, **options), seed, target_modules=targets)
        trained.save_pretrained(adapters["ab"[seed]])
    options["quantization"] = quantization
    loaded = load(llava, adapters=adapters, quantization=quantization)
    assert loaded.processor.tokenizer is loaded.tokenizer
    assert_close(mixed(loaded, ROWS[:3]), alone(llava, adapters, ROWS[:3], **options))

    ids = torch.tensor([[1, *[len(loaded.tokenizer) - 1] * 4, 50]])
    inputs = {"input_ids": ids, "pixel_values": torch.randn(1, 3, 16, 16)}
    for name, path in adapters.items():
        with loaded.adapters.applied([name]), torch.no_grad():
            found = loaded.model(**inputs).logits
            assert_close(found, lora.reference(llava, path, **options)(**inputs).logits)
        assert not torch.allclose(found, loaded.model(**inputs).logits, atol=1e-4)


def test_an_image_adapter_from_the_other_transformers_is_remapped(llava, tmp_path):
    model = lora.load_base(llava, auto_class=transformers.AutoModelForImageTextToText)
    trained = lora.train(model, target_modules=["q_proj", "linear_1"])
    trained.save_pretrained(str(tmp_path))
    moves = [
        ("model.language_model.model.", "model.model.language_model."),
        ("model.vision_tower.vision_model.", "model.model.vision_tower."),
        ("model.multi_modal_projector.", "model.model.multi_modal_projector."),
    ]

    def rename(key):
        for old, new in moves:
            key = key.replace(old, new) if compat.OLD_STACK else key.replace(new, old)
        return key

    lora.edit_tensors(tmp_path, lambda saved: {rename(key): each for key, each in saved.items()})
    assert_close(served(load(tmp_path), ids=BATCH), logits(trained, BATCH))
