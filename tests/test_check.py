import json
import re
from pathlib import Path

import jsonschema
import pytest
from safetensors.torch import load_file

from endpoint.cli import main
from tests import lora, tiny
from tests.conftest import SHARED, needs_shared

EXAMPLES = Path(__file__).parents[1] / "examples"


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
    assert report["result"] == "no problems, no warnings"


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
