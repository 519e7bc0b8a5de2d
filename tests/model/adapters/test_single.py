"""One adapter, as peft or unsloth saves it, gives what peft gives or is refused."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from endpoint.errors import RequestError, SetupError
from endpoint.model import compat
from endpoint.model.plan import plan_load
from endpoint.model.weights import load_model
from endpoint.settings import Settings
from tests import lora, tiny

IDS = torch.tensor([[1, 40, 77, 300, 9, 120, 55]])
needs_cpu_quantization = pytest.mark.skipif(compat.OLD_STACK, reason="transformers 4 quantizes only on a GPU")


def load(path, **settings):
    return load_model(str(path), Settings(**{"device": "cpu"} | settings))


def logits(model, ids=IDS):
    with torch.no_grad():
        return model(
            input_ids=ids.to(model.device), attention_mask=torch.ones_like(ids).to(model.device)
        ).logits


def served(loaded, name=None, ids=IDS):
    with loaded.adapters.applied([loaded.adapters.resolve(name)] * len(ids)):
        return logits(loaded.model, ids)


def greedy(model):
    ids = IDS.to(model.device)
    options = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False}
    return model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options).tolist()


def assert_close(found, expected, tolerance=2e-4):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


@pytest.fixture
def adapter(tiny_folder, tmp_path):
    return lora.save(tmp_path / "adapter", tiny_folder)


@pytest.mark.parametrize(
    "quantization", ["none", *(pytest.param(each, marks=needs_cpu_quantization) for each in ("4bit", "8bit"))]
)
def test_an_adapter_folder_equals_plain_peft_and_not_the_base(tiny_folder, adapter, quantization):
    loaded = load(adapter, quantization=quantization)
    expected = lora.reference(tiny_folder, adapter, quantization=quantization)
    base = lora.dequantized(tiny_folder, quantization)
    assert_close(served(loaded), logits(expected))
    assert_close(served(loaded, "base"), logits(base))
    with loaded.adapters.applied(["default"]):
        assert greedy(loaded.model) == greedy(expected) != greedy(base)
    assert loaded.facts["base_model"] == loaded.facts["tokenizer"] == tiny_folder
    assert loaded.facts["quantization"] == quantization


@pytest.mark.gpu
def test_an_adapter_on_a_gpu_runs_over_nf4(tiny_folder, adapter):
    loaded = load(adapter, device="auto", dtype="float32")
    expected = lora.reference(tiny_folder, adapter, quantization="4bit", device="cuda:0")
    assert (loaded.facts["quantization"], loaded.device.type) == ("4bit", "cuda")
    assert_close(served(loaded), logits(expected), 2e-3)
    assert greedy(loaded.model) == greedy(expected) != greedy(lora.load_base(tiny_folder, "4bit", "cuda:0"))


def test_half_precision_equals_plain_peft(tiny_folder, adapter):
    expected = logits(lora.reference(tiny_folder, adapter, dtype=torch.bfloat16))
    assert_close(served(load(adapter, dtype="bfloat16")), expected, 0.07)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("options", "mixable"),
    [
        ({"use_rslora": True}, True),
        ({"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"layers.1.mlp.up_proj": 50}}, True),
        ({"target_modules": ["q_proj", "v_proj"], "layers_to_transform": 0}, True),
        ({"target_modules": r".*\.1\..*(q|down)_proj", "lora_dropout": 0.5}, True),
        ({"target_modules": ["q_proj", "embed_tokens", "lm_head"]}, True),
        ({"modules_to_save": ["embed_tokens"]}, True),
        ({"modules_to_save": ["lm_head", "input_layernorm"]}, True),
        ({"modules_to_save": ["norm"]}, True),
        ({"target_modules": ["q_proj"], "modules_to_save": ["mlp"]}, True),
        ({"bias": "all"}, True),
        ({"use_dora": True}, False),
        ({"use_dora": True, "modules_to_save": ["lm_head"]}, False),
        ({"lora_bias": True}, False),
        ({"trainable_token_indices": [40, 77]}, False),
        ({"config": "ia3"}, False),
    ],
    ids=str,
)
def test_logits_match_those_before_saving(tmp_path, tied, options, mixable):
    base = tiny.save(tmp_path / "base", tiny.make_model(tie_word_embeddings=tied, attention_bias=True))
    if "config" in options:
        options = {"config": peft.IA3Config(task_type="CAUSAL_LM")}
    trained = lora.train(lora.load_base(base), **options)
    trained.save_pretrained(str(tmp_path / "adapter"))
    loaded = load(tmp_path / "adapter")
    assert loaded.adapters.mixable == mixable
    assert_close(served(loaded, "base"), logits(lora.load_base(base)))
    assert_close(served(loaded), logits(trained))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(("padding", "growth"), [(0, 2), (0, 64), (16, 0), (16, -14)])
@pytest.mark.parametrize(
    "options",
    [
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
        {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
        {},
        {"modules_to_save": ["embed_tokens", "lm_head"], "use_dora": True},
    ],
    ids=str,
)
def test_added_tokens_take_their_size_from_the_tensors(tmp_path, tied, padding, growth, options):
    tokenizer = tiny.make_tokenizer()
    rows = len(tokenizer) + padding
    base = tiny.save(tmp_path / "base", tiny.make_model(vocab_size=rows, tie_word_embeddings=tied))
    tokenizer.add_tokens(["<a>", "<b>"])
    model = lora.load_base(base)
    model.resize_token_embeddings(rows + growth, mean_resizing=False)
    trained = lora.train(model, **options)
    trained.save_pretrained(str(tmp_path / "adapter"))
    tokenizer.save_pretrained(tmp_path / "adapter")

    loaded = load(tmp_path / "adapter")
    ids = torch.tensor([loaded.tokenizer.encode("hello<a> world<b>")])
    assert ids.max() == len(tokenizer) - 1
    found = served(loaded, ids=ids)
    assert found.shape[-1] == loaded.vocab_size
    assert_close(found[..., : rows + growth], logits(trained, ids))
    assert found.softmax(-1)[..., rows + growth :].sum() == 0
    if options.get("use_dora") and growth:
        with pytest.raises(RequestError, match="changed its weights"):
            loaded.adapters.resolve("base")
    else:
        assert_close(served(loaded, "base").softmax(-1)[..., :rows], logits(lora.load_base(base)).softmax(-1))
        assert served(loaded, "base", ids).isfinite().all()


@pytest.mark.parametrize(
    "rename",
    [
        lambda key: f"base_model.model.{key}",
        lambda key: f"policy.{key}",
        lambda key: key.replace("base_model.model.", "base_model.model._orig_mod."),
        lambda key: key.removeprefix("base_model.model."),
        lambda key: key.replace(".weight", ".default.weight"),
    ],
)
def test_keys_with_another_prefix_are_remapped(tiny_folder, adapter, rename):
    expected = logits(lora.reference(tiny_folder, adapter))
    lora.edit_tensors(adapter, lambda tensors: {rename(key): each for key, each in tensors.items()})
    assert_close(served(load(adapter)), expected)


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda saved: {key.replace("layers", "blocks"): each for key, each in saved.items()},
            "match nothing",
        ),
        (lambda saved: saved | {"base_model.model.v_head.weight": torch.ones(1, 64)}, "v_head"),
        (lambda saved: {key: each for key, each in saved.items() if ".1." not in key}, "no tensor.*layers.1"),
        (
            lambda saved: {key: each for key, each in saved.items() if "v_proj" not in key},
            "no tensor.*v_proj",
        ),
        (lambda saved: {key: each for key, each in saved.items() if "lora_B" not in key}, "lora_[AB]"),
        (lambda saved: {key: each * torch.nan for key, each in saved.items()}, "non-finite"),
        (lambda saved: {}, "no tensors"),
    ],
)
def test_tensors_that_do_not_all_apply_are_refused(tiny_folder, tmp_path, dora, change, message):
    lora.edit_tensors(lora.save(tmp_path, tiny_folder, use_dora=dora), change)
    with pytest.raises(SetupError, match=message):
        load(tmp_path)


def test_an_adapter_on_layers_that_never_run_is_refused(tiny_folder, tmp_path, monkeypatch):
    lora.save(tmp_path, tiny_folder, target_modules=["up_proj"])
    monkeypatch.setattr(transformers.models.llama.modeling_llama.LlamaMLP, "forward", lambda self, x: x)
    with pytest.raises(SetupError, match="has no effect"):
        load(tmp_path)


def test_an_untrained_adapter_loads_with_a_warning(tiny_folder, tmp_path, caplog):
    load(lora.save(tmp_path, tiny_folder, strength=0))
    assert "may be untrained" in caplog.text


def test_a_wrong_base_or_rank_is_named(adapter, tmp_path):
    other = tiny.save(tmp_path / "other", tiny.make_model(intermediate_size=96))
    with pytest.raises(SetupError, match=r"does not fit.*base_model"):
        load(adapter, base_model=other)
    lora.edit_json(adapter, r=16)
    with pytest.raises(SetupError, match="rank 16"):
        load(adapter)


def test_a_base_on_the_training_machine_needs_the_setting(tiny_folder, adapter):
    expected = logits(lora.reference(tiny_folder, adapter))
    lora.edit_json(adapter, base_model_name_or_path="/content/drive/base")
    with pytest.raises(SetupError, match=r"/content/drive/base.*base_model"):
        load(adapter)
    assert_close(served(load(adapter, base_model=tiny_folder)), expected)


def test_an_adapter_beside_its_base_is_applied_once(tiny_folder, adapter):
    expected = logits(lora.reference(tiny_folder, adapter))
    shutil.copytree(tiny_folder, adapter, dirs_exist_ok=True)
    loaded = load(adapter, base_model=adapter)
    assert_close(served(loaded), expected)
    assert_close(served(loaded, "base"), logits(lora.load_base(tiny_folder)))


def test_the_adapters_tokenizer_template_and_end_tokens_win(adapter):
    Path(adapter, "chat_template.jinja").write_text("{{ messages[0].content }}!")
    lora.edit_json(adapter, "generation_config.json", eos_token_id=[7], temperature=0.5)
    plan = plan_load(adapter, Settings())
    assert plan.tokenizer.chat_template == "{{ messages[0].content }}!"
    assert (plan.end_tokens, plan.default_sampling.temperature) == ({2, 7}, 0.5)
    Path(adapter, "chat_template.jinja").unlink()
    tiny.make_tokenizer(chat_template=None).save_pretrained(adapter)
    plan = plan_load(adapter, Settings())
    assert (plan.facts()["tokenizer"], plan.tokenizer.chat_template) == (adapter, tiny.CHATML)


def test_a_config_from_unsloth_or_a_newer_peft_loads(tiny_folder, adapter):
    expected = logits(lora.reference(tiny_folder, adapter))
    newer = {"peft_version": "9.0", "qalora_group_size": 16, "use_qalora": False, "future_config": None}
    lora.edit_json(adapter, auto_mapping={"unsloth_fixed": True}, revision="unsloth", **newer)
    weights = Path(adapter, "adapter_model.safetensors")
    torch.save(load_file(weights), weights.with_suffix(".bin"))
    weights.unlink()
    assert_close(served(load(adapter)), expected)


@pytest.mark.parametrize(
    "changes",
    [{"use_future": True}, {"peft_type": "FUTURE"}, {"task_type": "SEQ_CLS"}],
)
def test_an_option_that_would_be_dropped_is_refused(adapter, changes):
    lora.edit_json(adapter, **changes)
    with pytest.raises(SetupError, match=str(*changes.values())):
        plan_load(adapter, Settings())


@pytest.mark.parametrize("start", ["pissa_niter_4", "pissa_niter_16", "corda"])
def test_a_start_that_cannot_be_repeated_is_refused_with_the_way_to_convert(adapter, start):
    lora.edit_json(adapter, init_lora_weights=start)
    with pytest.raises(SetupError, match=f"{start}.*path_initial_model_for_weight_conversion"):
        plan_load(adapter, Settings())


@pytest.mark.parametrize("peft_version", [None, "0.22.0"])
@pytest.mark.parametrize("run_by_peft", [False, True])
def test_a_scaled_embeddings_lora_gives_the_numbers_of_the_peft_that_saved_it(
    tmp_path, peft_version, run_by_peft
):
    model = tiny.make_model("gemma3_text", head_dim=16, tie_word_embeddings=False)
    base = tiny.save(tmp_path / "base", model)
    adapter = lora.save(tmp_path / "adapter", base, target_modules=["embed_tokens"])
    lora.edit_json(adapter, peft_version=peft_version)
    saved = load_file(f"{adapter}/adapter_model.safetensors")
    down, up = (saved[f"base_model.model.model.embed_tokens.lora_embedding_{half}"] for half in "AB")
    # The model multiplies what it looks up by 8. Only since 0.18 does peft do so with the LoRA's part.
    model.model.embed_tokens.weight.data += 2 * (up @ down).T / (1 if peft_version else 8)
    beside = {}
    if run_by_peft:
        beside["dora"] = lora.save(tmp_path / "dora", base, target_modules=["q_proj"], use_dora=True)
    loaded = load(adapter, adapters=beside)
    assert loaded.adapters.mixable != run_by_peft
    assert_close(served(loaded), logits(model))


def test_scaled_tokens_that_the_installed_peft_would_misread_are_refused(tmp_path):
    base = tiny.save(tmp_path / "base", tiny.make_model("gemma3_text", head_dim=16))
    adapter = lora.save(tmp_path / "adapter", base, trainable_token_indices=[40, 77])
    assert_close(served(load(adapter)), logits(lora.reference(base, adapter)))
    saved_by = json.loads(Path(adapter, "adapter_config.json").read_text()).get("peft_version")
    lora.edit_json(adapter, peft_version=None if saved_by else "0.22.0")
    with pytest.raises(SetupError, match=r"embed_scale.*install peft"):
        load(adapter)


def test_a_git_lfs_pointer_is_named(adapter):
    Path(adapter, "adapter_model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(SetupError, match="Git LFS"):
        load(adapter)


def test_an_adapter_that_rebuilds_its_base_offers_no_base(tiny_folder, tmp_path):
    trained = lora.train(lora.load_base(tiny_folder), init_lora_weights="pissa")
    trained.save_pretrained(str(tmp_path))
    loaded = load(tmp_path)
    assert_close(served(loaded), logits(trained), 2e-3)
    assert loaded.adapters.names == ("default",)
    with pytest.raises(SetupError, match="changes the weights of its base"):
        load(tiny_folder, adapters={"pissa": str(tmp_path)})


@pytest.mark.parametrize("config_class", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_prompt_learning_goes_through_generate(tiny_folder, tmp_path, config_class):
    lora.save(tmp_path, tiny_folder, config=config_class(task_type="CAUSAL_LM", num_virtual_tokens=4))
    loaded = load(tmp_path)
    assert loaded.adapters.adds_tokens
    with loaded.adapters.applied(["base"]):
        plain = greedy(loaded.model)
    with loaded.adapters.applied(["default"]):
        assert greedy(loaded.model) == greedy(lora.reference(tiny_folder, tmp_path)) != plain
    assert plain == greedy(lora.load_base(tiny_folder))


@needs_cpu_quantization
def test_a_quantized_base_is_not_quantized_again(tiny_folder, adapter, tmp_path):
    stored = tiny.save(tmp_path / "tiny-bnb-4bit", lora.load_base(tiny_folder, "4bit"))
    expected = logits(lora.reference(tiny_folder, adapter, quantization="4bit"))
    for quantization in ("auto", "4bit"):
        assert_close(served(load(adapter, base_model=stored, quantization=quantization)), expected)
    for quantization in ("none", "8bit"):
        with pytest.raises(SetupError, match=r"tiny-bnb-4bit.*base_model"):
            load(adapter, base_model=stored, quantization=quantization)


def test_fingerprints_follow_weights_and_precision_but_not_the_folder(tiny_folder, adapter, tmp_path):
    first = load(adapter).fingerprints
    assert load(shutil.copytree(adapter, tmp_path / "copy")).fingerprints == first
    other = load(lora.save(tmp_path / "other", tiny_folder, seed=1)).fingerprints
    reseeded = load(adapter, base_model=tiny.save(tmp_path / "base", tiny.make_model(seed=1))).fingerprints
    halved = load(adapter, dtype="bfloat16").fingerprints
    assert other["base"] == first["base"]
    assert len({*first.values(), *other.values(), *reseeded.values(), *halved.values()}) == 7
    json.dumps(load(adapter).facts)
