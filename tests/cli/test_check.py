import json
import re
import shutil
from pathlib import Path

import jsonschema
import pytest
from safetensors.torch import load_file, save_file

from endpoint.cli import main
from endpoint.model import compat
from tests import lora, pictures, tiny
from tests.cli.configs import LLAMA_8B, write_config
from tests.conftest import SHARED, needs_shared
from tests.memory import tensor_bytes
from tests.model.adapters.test_single import load, needs_cpu_quantization

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def check(capsys):
    """Returns the exit status, and the report's texts by label."""

    def run(*flags):
        capsys.readouterr()
        status, report = main(["check", *map(str, flags)]), {}
        for line in capsys.readouterr().out.splitlines():
            if line[:14].strip():
                label = line[:14].strip()
            report[label] = f"{report.get(label, '')}\n{line[14:]}".lstrip("\n")
        return status, report

    return run


def test_an_image_model_whose_logits_are_not_finite_fails(check, tmp_path):
    folder = pictures.save_llava(tmp_path)
    assert check("--model", folder)[0] == 0
    weights = load_file(file := f"{folder}/model.safetensors")
    broken = {key: each * float("nan") for key, each in weights.items() if "projector" in key}
    save_file({key: each.clone() for key, each in (weights | broken).items()}, file, {"format": "pt"})
    status, report = check("--model", folder)
    assert status != 0
    assert "logits are not finite" in " ".join(report.values())


def test_a_model_is_described(check, tiny_folder):
    status, report = check("--model", tiny_folder)
    parameters = sum(tensor.numel() for tensor in load_file(f"{tiny_folder}/model.safetensors").values())
    assert status == 0
    assert report["base"] == f"{tiny_folder} (llama)"
    assert tiny_folder in report["tokenizer"]
    assert repr("<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n") in report["template"]
    assert report["end tokens"] == "<|im_end|> (2)"
    assert report["precision"].startswith("float32, not quantized")
    assert f"about {parameters * 4 / 1000:.1f} kB for {parameters:,} parameters" in report["memory"]
    # Keys and values, two layers, two heads of 16 numbers, four bytes each, 1,024 positions.
    assert f"{2 * 2 * 2 * 16 * 4 * 1024 / 1000:.1f} kB of keys" in report["memory"]
    assert report["engine"].startswith("batching")
    assert report["engine"].endswith("\nnative CPU kernels on")
    assert report["tool format"].startswith("generic: this project's own")
    assert report["reasoning"].startswith("none")
    assert report["triton"].startswith("off: ")
    assert report["result"] == "no problems, no warnings"


@pytest.mark.parametrize(
    ("flags", "compiler", "reason"),
    [
        ([], "no-such-compiler", "needs GCC"),
        (["--native", "off"], "gcc", "a setting"),
        (["--compile", "on"], "gcc", "compiled"),
    ],
)
def test_it_says_why_the_native_kernels_are_off(check, tiny_folder, monkeypatch, flags, compiler, reason):
    monkeypatch.setenv("CC", compiler)
    status, report = check("--model", tiny_folder, *flags)
    assert status == 0
    assert reason in report["engine"].partition("\nnative CPU kernels off: ")[2]


@needs_cpu_quantization
@pytest.mark.parametrize("settings", [{}, {"quantization": "4bit"}, {"native": "off"}], ids=str)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_the_memory_of_a_16_bit_checkpoint_is_what_loading_takes(check, tmp_path, family, settings):
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    options = experts if family == "qwen3_moe" else {}
    tiny.save(tmp_path, tiny.make_model(family, head_dim=16, **options).bfloat16())
    flags = [f"--{name}={value}" for name, value in settings.items()]
    _, report = check("--model", tmp_path, "--no-weights", *flags)
    number, unit = report["memory"].split()[1:3]
    before = tensor_bytes()
    # Unquantized experts are all read as float32 before they are packed, which takes as much as not packing.
    loaded = load(tmp_path, **settings or ({"native": "off"} if options else {}))
    assert float(number) * {"kB": 1e3, "MB": 1e6}[unit] == pytest.approx(tensor_bytes() - before, rel=0.1)
    assert loaded.device.type == "cpu"


def test_a_trainers_folder_names_its_checkpoints(check, tiny_folder, tmp_path):
    shutil.copytree(tiny_folder, tmp_path / "checkpoint-40")
    status, report = check("--model", tmp_path)
    assert status == 1
    assert "checkpoint-40" in report["error"]


def test_hosts_gpus_and_the_command_are_given(check, tmp_path):
    write_config(tmp_path, LLAMA_8B)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    status, report = check("--model", tmp_path, "--no-weights")
    gpus = {line.split()[0]: line.partition(": ")[2] for line in report["GPUs"].splitlines()}
    assert status == 0
    assert "for 8,030,261,248 parameters" in report["memory"]
    assert "the stock container can load it" in report["hosts"]
    assert gpus["nvidia-t4"] == "does not fit"
    # 85% of the 4.8 GB that the weights and a pass of 2.1 GB leave, at 131,072 bytes a token.
    assert gpus["nvidia-l4"] == "a context of 31,000, room for 31,000 tokens in all"
    assert gpus["nvidia-a100"].startswith("a context of 131,072,")
    assert "--instance-type nvidia-l4" in report["deploy"]


@pytest.mark.skipif(compat.OLD_STACK, reason="transformers 4 has a linear layer for each expert")
def test_qwen3_30b_a3b_in_4bit_fits_a_24_gb_card(check, tmp_path):
    sizes = {
        "hidden_size": 2048,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
    }
    sizes |= {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    tiny.save(tmp_path, tiny.make_model("qwen3_moe", head_dim=16, num_experts=2, moe_intermediate_size=64))
    lora.edit_json(
        tmp_path,
        "config.json",
        **sizes,
        num_local_experts=128,
        vocab_size=151_936,
        max_position_embeddings=40_960,
    )
    _, report = check("--model", tmp_path, "--quantization", "4bit", "--no-weights")
    assert "61.1 GB in 16 bits or 18.1 GB in 4bit" in report["memory"]
    assert "unquantized" not in report.get("warning", "")
    assert (
        int(re.search(r"l4 x1 +24 GB  4bit: a context of ([\d,]+)", report["GPUs"])[1].replace(",", ""))
        > 16_000
    )


def weights_in(**scheme):
    return {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": scheme}}}


# 6,979,321,856 weights are in the blocks' linear layers, and the other 1,050,939,392 take 2.1 GB.
@pytest.mark.parametrize(
    ("options", "size", "on_l4", "on_a100"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, "awq, 5.7 GB", "awq", "awq"),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, "gptq, 9.1 GB", "gptq", "gptq"),
        ({"quant_method": "fp8"}, "fp8, 9.1 GB, and 16.1 GB on a GPU that expands", "fp8", "bfloat16"),
        ({"quant_method": "fp8", "modules_to_not_convert": ["mlp"]}, "fp8, 14.7 GB", "fp8", "bfloat16"),
        (
            weights_in(type="float", num_bits=8, strategy="channel"),
            "9.1 GB",
            "compressed-tensors",
            "bfloat16",
        ),
        (weights_in(type="int", num_bits=4, group_size=128), "5.7 GB, and 16.1 GB", "bfloat16", "bfloat16"),
    ],
)
def test_quantized_weights_have_their_true_size(check, tmp_path, options, size, on_l4, on_a100):
    write_config(tmp_path, LLAMA_8B | {"quantization_config": options})
    tiny.make_tokenizer().save_pretrained(tmp_path)
    _, report = check("--model", tmp_path, "--no-weights")
    gpus = {line.split()[0]: line.partition("GB  ")[2] for line in report["GPUs"].splitlines()}
    assert size in report["memory"]
    assert (gpus["nvidia-l4"].partition(":")[0], gpus["nvidia-a100"].partition(":")[0]) == (on_l4, on_a100)
    assert ("does not fit" in gpus["nvidia-t4"]) == ("bits" not in options)


@pytest.mark.skipif(compat.OLD_STACK, reason="transformers 4.51 does not know gpt-oss")
def test_gpt_oss_120b_fits_one_a100_in_mxfp4(check, tmp_path):
    write_config(tmp_path, {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}})
    tiny.make_tokenizer().save_pretrained(tmp_path)
    _, report = check("--model", tmp_path, "--no-weights")
    assert "stored in mxfp4, 65.2 GB" in report["memory"]
    assert "add kernels to requirements.txt" in report["hosts"]
    assert "--instance-type nvidia-a100 --instance-size x1" in report["deploy"]


def test_two_a100s_are_offered_where_no_single_gpu_will_do(check, tmp_path):
    write_config(
        tmp_path, LLAMA_8B | {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 72}
    )
    tiny.make_tokenizer().save_pretrained(tmp_path)
    _, report = check("--model", tmp_path, "--no-weights")
    assert "--instance-type nvidia-a100 --instance-size x2" in report["deploy"]


@pytest.mark.parametrize("form", ["file", "folder", "with a config"])
def test_gguf_is_named(check, tmp_path, form):
    (file := tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    if form == "with a config":
        (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    status, report = check("--model", file if form == "file" else tmp_path)
    assert status == 1 and "is in GGUF" in report["error"]


def test_a_prompt_is_run_under_the_grammar(check, tiny_folder):
    status, report = check(
        "--model", tiny_folder, "--prompt", "hi", "--regex", "[01]{40}", "--max-new-tokens", 3
    )
    assert status == 0
    assert re.match(r'"[01]+"\n3 tokens, ended by length', report["reply"])
    assert "the reply is not valid" in report["warning"]


def test_a_grammar_that_fights_the_model_is_warned_of(check, tmp_path):
    sure = tiny.make_model()
    sure.lm_head.weight.data *= 100
    _, report = check(
        "--model", tiny.save(tmp_path, sure), "--prompt", "hi", "--choice", "Zq7", "--choice", "Xj9"
    )
    assert re.search("the model hardly writes this language.*it wanted to", report["warning"])


def test_the_slow_engine_path_is_explained(check, tiny_folder):
    status, report = check("--model", tiny_folder, "--engine", "generate")
    assert status == 0
    assert report["engine"].startswith("generate, one request at a time, because")


@pytest.mark.parametrize("options", [{}, {"use_dora": True}])
def test_a_trained_adapter_changes_the_logits(check, tiny_folder, tmp_path, options):
    status, report = check("--model", lora.save(tmp_path, tiny_folder, **options))
    assert status == 0
    assert tiny_folder in report["base"]
    assert "rank 4" in report["adapter"]
    assert float(report["logits"].rpartition(" ")[2]) > 0.1
    assert "set base_model to its Hub id" in report["warning"]


def test_an_untrained_adapter_is_a_problem(check, tiny_folder, tmp_path):
    status, report = check("--model", lora.save(tmp_path, tiny_folder, strength=0))
    assert status == 1
    assert "does not change the logits" in report["error"]


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("strength", [0, 0.1])
def test_added_tokens_do_not_pass_for_training(check, tiny_folder, tmp_path, strength):
    tokenizer, model = tiny.make_tokenizer(), lora.load_base(tiny_folder)
    tokenizer.add_tokens(["<a>", "<b>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    lora.train(model, strength=strength, modules_to_save=["embed_tokens", "lm_head"]).save_pretrained(
        tmp_path
    )
    tokenizer.save_pretrained(tmp_path)
    _, report = check("--model", tmp_path)
    if strength:
        assert 0.1 < float(report["logits"].rpartition(" ")[2]) < 100
    else:
        assert "logits" not in report and "changes no other logit" in report["warning"]


@pytest.mark.parametrize(
    ("base", "setting", "warns"),
    [("tuned-base", False, True), ("tuned/b", False, True), ("tuned/b", True, False)],
)
def test_a_base_that_the_host_will_lack_warns(check, tiny_folder, tmp_path, base, setting, warns):
    adapter = lora.save(tmp_path / "tuned", str(shutil.copytree(tiny_folder, tmp_path / base)))
    if setting:
        Path(adapter, "endpoint.toml").write_text('base_model = "b"')
    status, report = check("--model", adapter, "--no-weights")
    assert (status, "a host will not have" in report.get("warning", "")) == (0, warns)


def test_a_clone_without_its_weights_warns(check, tmp_path):
    Path(tiny.save(tmp_path), "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert (
        "model.safetensors is a Git LFS pointer" in check("--model", tmp_path, "--no-weights")[1]["warning"]
    )


def test_a_template_that_drops_the_message_is_a_problem(check, tiny_folder):
    other_keys = "{% for turn in messages %}{{ turn['from'] }}: {{ turn['value'] }}{% endfor %}"
    status, report = check("--model", tiny_folder, "--chat-template", other_keys, "--no-weights")
    assert status == 1
    assert "leaves out the user's message" in report["error"]


def test_a_missing_base_names_its_remedy(check, tiny_folder, tmp_path):
    lora.edit_json(lora.save(tmp_path, tiny_folder), base_model_name_or_path="/training/machine/base")
    status, report = check("--model", tmp_path)
    assert status == 1
    assert "/training/machine/base" in report["error"] and "base_model" in report["error"]
    assert check("--model", tmp_path, "--base-model", tiny_folder)[0] == 0


def test_weights_are_read_only_when_asked(check, tmp_path):
    Path(tiny.save(tmp_path), "model.safetensors").write_bytes(b"cut short")
    status, report = check("--model", tmp_path, "--no-weights")
    assert status == 0
    assert "engine" in report["not tried"]
    assert check("--model", tmp_path)[0] == 1


def test_a_template_that_cannot_render_is_a_problem(check, tmp_path):
    tiny.save(tmp_path, tokenizer=tiny.make_tokenizer("{{ raise_exception('never') }}"))
    status, report = check("--model", tmp_path)
    assert status == 1
    assert "never" in report["error"]


def test_a_grammar_alone_needs_no_model(check, tmp_path):
    (file := tmp_path / "g.gbnf").write_text('root ::= [01]{3} "é很"', encoding="utf-8")
    status, report = check("--grammar", file)
    examples = [json.loads(line) for line in report["examples"].splitlines()]
    assert status == 0
    assert "base" not in report
    assert len(set(examples)) == 5
    assert all(re.fullmatch("[01]{3}é很", text) for text in examples)


def test_a_grammar_error_points_at_its_place(check, tmp_path):
    (file := tmp_path / "g.gbnf").write_text('root ::= item\nitem ::= "a" missing\n')
    status, report = check("--grammar", file)
    message, line, caret = report["error"].splitlines()
    assert status == 1
    assert message.startswith(f"{file}: line 2, column 14")
    assert line[caret.index("^") :] == "missing"


def test_a_grammar_warning_is_not_a_problem(check, tmp_path):
    (file := tmp_path / "g.gbnf").write_text('root ::= "a" | spare\n')
    status, report = check("--grammar", file)
    assert status == 0
    assert "spare" in report["warning"]
    assert report["examples"] == '"a"'


def test_a_schemas_examples_are_valid(check):
    file = EXAMPLES / "person.schema.json"
    status, report = check("--schema", file)
    assert status == 0
    for line in report["examples"].splitlines():
        jsonschema.validate(json.loads(line), json.loads(file.read_text()))


def test_a_broken_schema_gives_its_line(check, tmp_path):
    (file := tmp_path / "s.json").write_text('{\n  "type": object\n}')
    status, report = check("--schema", file)
    assert status == 1
    assert "line 2, column 11" in report["error"]
    assert check("--schema", tmp_path / "absent.json")[0] == 1


@needs_shared
def test_public_grammars_have_examples(check):
    files = sorted(file for file in (SHARED / "grammars").rglob("*") if file.suffix in (".gbnf", ".ebnf"))
    assert [file.name for file in files if "examples" not in check("--grammar", file)[1]] == []
