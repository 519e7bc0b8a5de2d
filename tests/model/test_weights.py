"""What gets loaded for a path and its settings."""

import json
import os
import shutil
import traceback
from pathlib import Path

import pytest
import torch
import transformers

from endpoint.errors import SetupError
from endpoint.model import compat, plan
from endpoint.model.plan import plan_load
from endpoint.request import Sampling
from endpoint.settings import Settings
from tests import lora, tiny
from tests.model.adapters.test_single import IDS, assert_close, load, logits


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return str(shutil.copytree(tiny_folder, tmp_path / "model"))


def test_a_half_precision_checkpoint_runs_in_float32_on_a_cpu(tmp_path):
    model = tiny.make_model(vocab_size=400).to(torch.bfloat16)
    loaded = load(tiny.save(tmp_path, model))
    assert (loaded.dtype, loaded.vocab_size, loaded.context_length) == (torch.float32, 400, 1024)
    assert (loaded.processor, loaded.adapters.names, loaded.model.training) == (None, ("base",), False)
    assert_close(logits(loaded.model), logits(lora.load_base(tmp_path)), 0)


@pytest.mark.gpu
def test_a_gpu_keeps_the_checkpoints_half_precision(tmp_path):
    loaded = load(tiny.save(tmp_path, tiny.make_model().half()), device="auto")
    assert (loaded.device.type, loaded.dtype, loaded.facts["quantization"]) == ("cuda", torch.float16, "none")
    assert logits(loaded.model).dtype == torch.float16


def test_the_path_wins_only_if_it_holds_a_model(tiny_folder, folder, tmp_path, monkeypatch):
    assert plan_load(folder, Settings(model=tiny_folder)).name == folder
    for path in ("", str(tmp_path), str(tmp_path / "absent")):
        assert plan_load(path, Settings(model=tiny_folder)).name == tiny_folder
    for path in (str(tmp_path), str(tmp_path / "absent"), f"{folder}/config.json"):
        with pytest.raises(SetupError, match=tmp_path.name):
            plan_load(path, Settings())
    monkeypatch.setattr(plan, "DEFAULT_MODEL", folder)
    assert plan_load("", Settings()).source.location == folder
    assert plan_load("", Settings(served_name="mine")).name == "mine"


def test_planning_reads_no_weights(folder):
    Path(folder, "model.safetensors").write_text("not weights")
    assert plan_load(folder, Settings()).facts()["model_type"] == "llama"
    with pytest.raises(SetupError, match="cannot be loaded"):
        load(folder)


def test_end_tokens_come_from_tokenizer_generation_config_and_template(folder):
    tokenizer = tiny.make_tokenizer()
    tokenizer.eos_token = "<|endoftext|>"
    tokenizer.save_pretrained(folder)
    lora.edit_json(folder, "generation_config.json", eos_token_id=[5, 9999])
    assert load(folder).end_tokens == {0, 2, 5}
    plain = "{% for message in messages %}<|im_start|>{{ message.content }}.\n{% endfor %}"
    assert load(folder, chat_template=plain).end_tokens == {0, 5}


def test_only_stated_sampling_options_are_defaults(folder):
    assert load(folder).default_sampling == Sampling()
    lora.edit_json(folder, "generation_config.json", do_sample=True, temperature=0.6, top_p=0.9)
    assert load(folder).default_sampling == Sampling(do_sample=True, temperature=0.6, top_p=0.9)


def test_a_trainers_folder_names_its_checkpoints(tiny_folder, tmp_path):
    for step in (1000, 900):
        shutil.copytree(tiny_folder, tmp_path / f"checkpoint-{step}")
    with pytest.raises(SetupError, match="in it: checkpoint-900, checkpoint-1000"):
        plan_load(str(tmp_path), Settings())


def test_loading_draws_no_progress_bar_into_a_log(tmp_path, capsys):
    tiny.make_model().save_pretrained(tmp_path, max_shard_size="200KB")
    tiny.make_tokenizer().save_pretrained(tmp_path)
    transformers.utils.logging.enable_progress_bar()
    lora.load_base(tmp_path)
    assert "%|" in capsys.readouterr().err
    load(tmp_path)
    assert "%|" not in capsys.readouterr().err
    assert transformers.utils.logging.is_progress_bar_enabled()


def test_a_model_that_overflows_float16_is_refused(tmp_path):
    model = tiny.make_model()
    model.model.layers[0].mlp.down_proj.weight.data *= 3e4
    tiny.save(tmp_path, model)
    assert logits(load(tmp_path).model).isfinite().all()
    with pytest.raises(SetupError, match="overflow in float16; set dtype"):
        load(tmp_path, dtype="float16")


def test_the_chat_template_setting_is_text_or_a_file(folder, tmp_path):
    template = "{{ messages[0].content }}?"
    (tmp_path / "chat.jinja").write_text(template, encoding="utf-16")
    for value in (template, str(tmp_path / "chat.jinja")):
        assert plan_load(folder, Settings(chat_template=value)).tokenizer.chat_template == template


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"chat_template": "absent.jinja"}, "absent.jinja"),
        ({"chat_template": "{% for %}"}, "not valid Jinja"),
        ({"dtype": "flaot16"}, "float16"),
        ({"device": "quantum"}, "device 'quantum'"),
        ({"device": "cuda:99"}, "CUDA devices"),
    ],
)
def test_bad_settings_are_named(tiny_folder, settings, message):
    with pytest.raises(SetupError, match=message):
        load(tiny_folder, **settings)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: Path(folder, "config.json").write_text("{"), "config.json"),
        (lambda folder: Path(folder, "model.safetensors").unlink(), "no weights"),
        (lambda folder: [file.unlink() for file in Path(folder).glob("tokenizer*")], "no tokenizer"),
        (lambda folder: lora.edit_json(folder, "config.json", model_type="future"), "does not know"),
        (lambda folder: lora.edit_json(folder, "config.json", model_type="vit"), "does not generate text"),
        (lambda folder: lora.edit_json(folder, "config.json", num_hidden_layers=3), "lacks 9 weights"),
        (
            lambda folder: lora.edit_json(
                folder, "config.json", model_type="own", auto_map={"AutoConfig": "a.B"}
            ),
            "trust_remote_code",
        ),
    ],
)
def test_damaged_files_are_named(folder, damage, message):
    damage(folder)
    with pytest.raises(SetupError, match=message):
        load(folder)


@pytest.mark.skipif(not compat.OLD_STACK, reason="transformers 5 quantizes on a CPU")
def test_the_old_stack_refuses_4bit_on_a_cpu(folder):
    with pytest.raises(SetupError, match=r"needs a CUDA GPU.*quantization to none"):
        load(folder, quantization="4bit")
    lora.edit_json(folder, "config.json", quantization_config={"load_in_4bit": True})
    with pytest.raises(SetupError, match="unquantized original"):
        load(folder)


def test_files_saved_by_transformers_5_mean_the_same_on_both_stacks(tmp_path):
    model = tiny.make_model(rope_theta=500.0, rope_scaling={"rope_type": "linear", "factor": 2.0})
    folder = tiny.save(tmp_path, model)
    saved = json.loads(Path(folder, "config.json").read_text())
    saved = {name: value for name, value in saved.items() if not name.startswith("rope_")}
    saved["rope_parameters"] = {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}
    Path(folder, "config.json").write_text(json.dumps(saved))
    newer = {"tokenizer_class": "TokenizersBackend", "extra_special_tokens": ["<|im_start|>"]}
    lora.edit_json(folder, "tokenizer_config.json", **newer)
    loaded = load(folder)
    assert_close(logits(loaded.model), logits(model))
    assert loaded.tokenizer.encode("<|im_start|>hello") == tiny.make_tokenizer().encode("<|im_start|>hello")


def test_an_encoder_decoder_loads_with_its_adapter(tmp_path):
    config = transformers.T5Config(
        vocab_size=384, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    base = tiny.save(tmp_path / "base", transformers.T5ForConditionalGeneration(config))
    model = lora.load_base(base, auto_class=transformers.AutoModelForSeq2SeqLM)
    trained = lora.train(model, task_type="SEQ_2_SEQ_LM")
    trained.save_pretrained(str(tmp_path / "adapter"))
    inputs = {"input_ids": IDS, "decoder_input_ids": IDS[:, :3]}
    assert_close(load(tmp_path / "adapter").model(**inputs).logits, trained(**inputs).logits)


def test_an_access_token_never_shows_in_an_error(folder, monkeypatch):
    def leak(*_, **__):
        raise OSError(f"Invalid header value {os.environ['HF_TOKEN']!r}")

    secret = "hf_" + "s3cr3t"
    monkeypatch.setenv("HF_TOKEN", f"{secret}\n")
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", leak)
    with pytest.raises(SetupError, match="Invalid header") as caught:
        load(folder)
    assert secret not in "".join(traceback.format_exception(caught.value))
    assert caught.value.__context__ is None


@pytest.mark.real_model
def test_smolvlm_gets_a_processor_and_the_template_setting():
    found = plan_load("HuggingFaceTB/SmolVLM-256M-Instruct", Settings(chat_template=tiny.CHATML))
    assert found.processor.chat_template == found.tokenizer.chat_template == tiny.CHATML
    assert found.tokenizer.convert_tokens_to_ids("<end_of_utterance>") in found.end_tokens
    assert found.context_length == 8192
