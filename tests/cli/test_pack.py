import hashlib
import json
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import ModelCard
from huggingface_hub.utils import filter_repo_objects

from endpoint import EndpointHandler
from endpoint.cli import main
from endpoint.cli.pack import contents as packed_contents
from endpoint.settings import load_settings
from tests import lora
from tests.cli.configs import LLAMA_8B, write_config

ROOT = Path(__file__).parents[2]
LEDGER = ".endpoint-pack.json"


def pack(folder, *flags):
    return main(["pack", str(folder), *map(str, flags)])


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def as_earlier_release(folder, name, data):
    (folder / name).write_bytes(data)
    ledger = json.loads((folder / LEDGER).read_text())
    ledger["files"][name] = hashlib.sha256(data).hexdigest()
    (folder / LEDGER).write_text(json.dumps(ledger))


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """The Hub ids here are made up."""
    monkeypatch.setattr(huggingface_hub, "model_info", unreachable)


def unreachable(*_, **__):
    raise ConnectionError("no network")


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_folder):
    return lora.save(tmp_path_factory.mktemp("trained"), tiny_folder)


@pytest.fixture
def adapter(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "my adapter")


@pytest.mark.parametrize("name", ["handler.py", "requirements.txt", "model_card.md"])
def test_the_wheels_templates_match_the_repository(name):
    template = ROOT / "endpoint/cli/pack/templates" / name.replace(".py", ".txt")
    assert template.read_text() == (ROOT / name).read_text(), f"copy {name} to {template}"


def test_an_adapter_is_packed_and_nothing_of_its_own_changes(adapter, capsys):
    before = contents(adapter)
    assert pack(adapter, "--repo", "ada/SQL_lora") == 0
    after, printed = contents(adapter), capsys.readouterr().out
    assert before.items() <= after.items()
    assert {"handler.py", "requirements.txt", "endpoint.toml", "model_card.md"} <= after.keys()
    package = {str(file.relative_to(ROOT)) for file in (ROOT / "endpoint").rglob("*") if file.is_file()}
    assert {name for name in package if "__pycache__" not in name} <= after.keys()
    assert not any("__pycache__" in name for name in after)
    assert f"hf upload ada/SQL_lora '{adapter}' ." in printed
    assert "hf endpoints deploy sql-lora --repo ada/SQL_lora" in printed
    assert "pack with --base-model" in printed and "the Hub refuses a card" in printed


@pytest.mark.parametrize(("flags", "base"), [([], None), (["--base-model", "org/base"], "org/base")])
def test_the_card_names_only_a_base_on_the_hub(adapter, flags, base):
    (adapter / "README.md").unlink()
    assert pack(adapter, *flags) == 0
    data = ModelCard.load(adapter / "README.md").data
    assert (data.base_model, data.library_name, data.pipeline_tag) == (base, "peft", "text-generation")
    assert "endpoints-template" in data.tags


def test_flags_become_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("ENDPOINT_MAX_N", "7")
    folder = tmp_path / "new"
    flags = ["--model", "org/model", "--max-time", "5", "--trust-remote-code", "--adapters", "a b=org/x"]
    assert pack(folder, *flags, "--served-name", 'é"🦜\\', "--image-hosts", "a.test,b.test") == 0
    assert tomllib.loads((folder / "endpoint.toml").read_text(encoding="utf-8")) == {
        "model": "org/model",
        "max_time": 5,
        "trust_remote_code": True,
        "adapters": {"a b": "org/x"},
        "served_name": 'é"🦜\\',
        "image_hosts": ["a.test", "b.test"],
    }
    assert pack(folder, "--max-time", "9") == 0
    settings = load_settings(str(folder))
    assert (settings.model, settings.max_time) == ("org/model", 9)
    assert ModelCard.load(folder / "README.md").data.base_model == "org/model"


def test_relative_paths_still_work_from_the_folder(tmp_path, trained, tiny_folder, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_folder, "base")
    shutil.copytree(trained, "repo/sql")
    assert pack("repo", "--model", "base", "--adapters", "sql=repo/sql") == 0
    saved = tomllib.loads(Path("repo/endpoint.toml").read_text())
    assert saved == {"model": str(tmp_path / "base"), "adapters": {"sql": "sql"}}
    assert ModelCard.load("repo/README.md").data.base_model is None


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ([], "--model"),
        (["--model", "./no/such/folder"], "neither a folder"),
        (["--model", "org/model", "--api-key", "sesame"], "ENDPOINT_API_KEY"),
        (["--model", "org/model", "--admin-key", "sesame"], "ENDPOINT_ADMIN_KEY"),
        (["--model", "org/model", "--dtype", "flaot16"], "float16"),
        (["--model", "org/model", "--device", "quantum"], "cuda:N"),
        (["--model", "org/model", "--quantization", "5bit"], "4bit"),
        (["--model", "org/model", "--chat-template", "typo.jinja"], "neither a file"),
        (["--model", __file__], "is a file"),
    ],
)
def test_a_refusal_writes_nothing(tmp_path, capsys, flags, remedy):
    assert pack(tmp_path / "new", *flags) == 1
    assert remedy in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_an_unused_model_flag_is_refused(adapter, capsys):
    assert pack(adapter, "--model", "org/model") == 1
    assert "--base-model" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["handler.py", "requirements.txt", "endpoint/service.py", "endpoint"])
def test_a_users_file_is_replaced_only_by_force(adapter, capsys, name):
    (adapter / name).parent.mkdir(exist_ok=True)
    (adapter / name).write_text("mine\n")
    before = contents(adapter)
    assert pack(adapter) == 1
    assert name in capsys.readouterr().err
    assert contents(adapter) == before
    assert pack(adapter, "--force") == 0
    assert (adapter / f"{name}.orig").read_text() == "mine\n"
    assert (adapter / "README.md.orig").read_bytes() == before["README.md"]
    assert (adapter / "handler.py").read_text() == (ROOT / "handler.py").read_text()


def test_packing_again_upgrades_and_keeps_edits(adapter):
    assert pack(adapter) == 0
    with (adapter / "endpoint.toml").open("a") as file:
        file.write("max_n = 3  # mine\n")
    with (adapter / "requirements.txt").open("a") as file:
        file.write("sentencepiece\n")
    (adapter / "endpoint/plugin.py").write_text("mine\n")
    wanted = contents(adapter)
    as_earlier_release(adapter, "endpoint/service.py", b"old\n")
    as_earlier_release(adapter, "endpoint/removed.py", b"old\n")
    assert pack(adapter) == 0
    assert contents(adapter) == wanted
    assert pack(adapter, "--max-n", "4") == 1


def test_packing_with_the_folders_own_copy_does_not_adopt_its_edits(adapter, monkeypatch):
    assert pack(adapter) == 0
    for name in ("service.py", "plugin.py"):
        (adapter / "endpoint" / name).write_text("mine\n")
    with monkeypatch.context() as patch:  # As `python -m endpoint pack .` there.
        patch.setattr(packed_contents, "PACKAGE", adapter / "endpoint")
        assert pack(adapter, "--max-n", "4") == 0
    assert pack(adapter) == 1
    assert pack(adapter, "--force") == 0
    assert (adapter / "endpoint/service.py.orig").read_text() == "mine\n"
    assert (adapter / "endpoint/plugin.py").read_text() == "mine\n"


def test_what_force_and_new_flags_replace_is_said(adapter, capsys):
    (adapter / "requirements.txt").write_text("torch==2.1\ntiktoken>=0.7\n")
    (adapter / "endpoint.toml").write_text('adapters = {sql = "org/sql"}')
    assert pack(adapter) == 1
    assert "replaces your README.md too" in capsys.readouterr().err
    assert pack(adapter, "--force", "--adapters", "poems=org/poems") == 0
    printed = capsys.readouterr().out
    assert "no longer has tiktoken>=0.7;" in printed
    assert "adapters was {'sql': 'org/sql'}" in printed


def upload_flags(printed, flag):
    words = shlex.split(printed[printed.index("  hf upload") : printed.index("Deploy it")])
    return [words[place + 1] for place, word in enumerate(words) if word == flag]


def uploaded(folder, printed):
    return set(filter_repo_objects(contents(folder), ignore_patterns=upload_flags(printed, "--exclude")))


@pytest.mark.parametrize("inner", [".", "checkpoint-500", "runs/best"])
def test_the_upload_leaves_out_what_only_training_needs(trained, tmp_path, capsys, inner):
    model = shutil.copytree(trained, tmp_path / inner, dirs_exist_ok=True)
    training = ["optimizer.pt", "scheduler.pt", "rng_state_1.pth", "trainer_state.json", "training_args.bin"]
    training.append("global_step500/optim_states.pt")
    (model / "global_step500").mkdir()
    for name in training:
        (model / name).touch()
    assert pack(tmp_path, *(["--model", model] if inner != "." else [])) == 0
    left = contents(tmp_path).keys() - uploaded(tmp_path, capsys.readouterr().out)
    assert left == {str(Path(inner, name)) for name in training}


def test_a_folder_packed_by_the_first_release_opens_and_upgrades(release, adapter, tmp_path, capsys):
    release("8a04faa", "-m", "endpoint", "pack", adapter, "--max-new-tokens", 3)
    assert (adapter / "endpoint/checking/model.py").is_file()
    on_hub = set(contents(adapter))
    subprocess.run([sys.executable, "-m", "compileall", "-q", adapter / "endpoint/checking"], check=True)
    with EndpointHandler(adapter, cache_tokens=256) as handler:
        (reply,) = handler({"inputs": "hi", "parameters": {"details": True, "temperature": 0}})
    assert reply["details"]["generated_tokens"] == 3

    assert pack(adapter) == 0
    printed = capsys.readouterr().out
    assert pack(tmp_path / "fresh", "--model", adapter) == 0
    fresh = {path.relative_to(tmp_path / "fresh") for path in (tmp_path / "fresh/endpoint").rglob("*")}
    assert {path.relative_to(adapter) for path in (adapter / "endpoint").rglob("*")} == fresh
    deleted = set(filter_repo_objects(on_hub, allow_patterns=upload_flags(printed, "--delete")))
    assert (on_hub - deleted) | uploaded(adapter, printed) == contents(adapter).keys()


def test_an_edited_module_that_is_now_stale_is_named_and_never_lost(adapter, capsys):
    assert pack(adapter) == 0
    as_earlier_release(adapter, "endpoint/removed.py", b"old\n")
    (adapter / "endpoint/removed.py").write_text("mine\n")
    assert pack(adapter) == 0
    assert "no longer has endpoint/removed.py" in capsys.readouterr().out
    assert pack(adapter, "--force") == 0
    assert [file.name for file in adapter.glob("endpoint/removed*")] == ["removed.py.orig"]


OWN_CODE = {"AutoConfig": "own.Config"}


@pytest.mark.parametrize(
    ("model", "flags", "verdict", "deploys"),
    [
        ({"model_type": "vit"}, [], "cannot generate text with vit models", False),
        ({"model_type": "own", "auto_map": OWN_CODE}, [], "set trust_remote_code", False),
        (
            {"model_type": "own", "auto_map": OWN_CODE},
            ["--trust-remote-code"],
            "container can load it\n",
            True,
        ),
        ({"quantization_config": {"bits": 4}}, [], "names no quant_method", False),
        ({"quantization_config": {"quant_method": "awq"}}, [], "only if you add autoawq to", True),
        ({"quantization_config": {"quant_method": "modelopt"}}, [], "NVIDIA ModelOpt", False),
        ({"quantization_config": {"load_in_4bit": True}}, [], "container can load it\n", True),
    ],
)
def test_no_host_is_promised_for_a_model_that_needs_more(tmp_path, capsys, model, flags, verdict, deploys):
    write_config(tmp_path, {"model_type": "llama", "num_hidden_layers": 1} | model)
    assert pack(tmp_path, *flags) == 0
    hosts, _, command = capsys.readouterr().out.partition("Deploy it")
    assert verdict in hosts
    assert ("hf endpoints deploy" in command) == deploys


@pytest.mark.parametrize(
    ("model", "options", "obstacle"),
    [
        ({}, {"peft_version": "0.22.0", "target_parameters": None, "qalora_group_size": 16}, None),
        *(({"model_type": name}, {}, name) for name in ("qwen3_5", "gpt_oss", "smollm3", "gemma4")),
        ({"model_type": "llava", "text_config": {"model_type": "smollm3"}}, {}, "smollm3"),
        ({}, {"target_parameters": ["mlp.experts.down_proj"]}, "target_parameters"),
        ({}, {"peft_type": "SHIRA"}, "SHIRA"),
        ({"model_type": "smollm3", "auto_map": OWN_CODE}, {}, "smollm3"),
    ],
)
def test_the_deploy_command_is_for_a_host_that_can_load_it(adapter, capsys, model, options, obstacle):
    write_config(adapter / "base", {"model_type": "llama", "num_hidden_layers": 1} | model)
    lora.edit_json(adapter, **options)
    assert pack(adapter, "--base-model", adapter / "base") == 0
    hosts, _, command = capsys.readouterr().out.partition("Deploy it")
    assert "hf-serve can load it, given the variable TRUST_REMOTE_CODE=1" in hosts
    if obstacle:
        assert obstacle in hosts.partition("the stock container cannot load it")[2].splitlines()[0]
        assert "--framework custom" in command and "--framework pytorch" not in command
    else:
        assert "the stock container can load it" in hosts
        assert "--framework pytorch" in command and "--env TRUST_REMOTE_CODE=1" in command


@pytest.mark.parametrize(
    ("width", "flags", "machine"),
    [
        (280_000, [], "gpu --instance-type nvidia-l4 --instance-size x1"),
        (560_000, [], "gpu --instance-type nvidia-l40s --instance-size x1"),
        (
            560_000,
            ["--quantization", "4bit", "--device", "cuda:0"],
            "gpu --instance-type nvidia-l4 --instance-size x1",
        ),
        (14_336, ["--device", "cpu"], "cpu --instance-type intel-spr --instance-size x8"),
    ],
)
def test_the_deploy_command_is_for_a_machine_that_holds_it(tmp_path, capsys, width, flags, machine):
    write_config(tmp_path, LLAMA_8B | {"num_hidden_layers": 2, "intermediate_size": width})
    assert pack(tmp_path, *flags) == 0
    assert f"--accelerator {machine} " in capsys.readouterr().out


def test_what_could_not_be_checked_is_said(tmp_path, capsys):
    assert pack(tmp_path, "--model", "org/model") == 0
    assert "The model was not checked: 'org/model'" in capsys.readouterr().out


def test_the_upload_has_the_checkpoint_in_use_and_no_secrets(trained, tmp_path, capsys):
    for step in (50, 500):
        shutil.copytree(trained, tmp_path / f"checkpoint-{step}")
    (tmp_path / ".env").write_text("HF_TOKEN=sesame")
    assert pack(tmp_path) == 1
    assert "checkpoint-50, checkpoint-500" in capsys.readouterr().err
    assert pack(tmp_path, "--model", tmp_path / "checkpoint-500") == 0
    printed = capsys.readouterr().out
    assert "pack with --base-model" in printed
    left = contents(tmp_path).keys() - uploaded(tmp_path, printed)
    assert {Path(name).parts[0] for name in left} == {".env", "checkpoint-50"}
    assert pack(tmp_path, "--model", "org/model") == 0
    left = contents(tmp_path).keys() - uploaded(tmp_path, capsys.readouterr().out)
    assert {Path(name).parts[0] for name in left} == {".env", "checkpoint-50", "checkpoint-500"}


def test_the_files_of_a_decision_model_are_uploaded(adapter, capsys):
    files = {"decision.json": "{}", "decision_template.jinja": "{{ state }}"}
    for name, text in (files | {".gitignore": "*_template.jinja\n"}).items():
        (adapter / name).write_text(text)
    assert pack(adapter) == 0
    printed = capsys.readouterr()
    assert files.keys() <= uploaded(adapter, printed.out)
    assert ".gitignore keeps decision_template.jinja out" in printed.out + printed.err


@pytest.mark.parametrize(
    ("name", "text", "warning"),
    [
        (".gitignore", "*.pyc\nwandb/\n", None),
        (".gitignore", "model/\n", ".gitignore keeps endpoint/model/"),
        (".gitignore", "*.safetensors\n", ".gitignore keeps adapter_model.safetensors out"),
        ("adapter_model.safetensors", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("adapter_model.safetensors", None, "has no weights"),
        ("endpoint.toml", 'chat_template = "{{ messages }}"\nadapters = "a=org/a"', None),
        ("endpoint.toml", 'chat_template = "../chat.jinja"', "will not have the chat template"),
        ("endpoint.toml", 'base_model = "../other"', "cannot load '../other'"),
        ("endpoint.toml", 'base_model = "inner"', None),
        ("endpoint.toml", 'adapters = {a = "../other"}', "'a' is outside"),
        ("adapter_config.json", '{"base_model_name_or_path": "./inner"}', "cannot load './inner'"),
        ("README.md", "---\nbase_model:\n- /my models/base\n---\n", "base_model is '/my models/base'"),
        ("README.md", "---\nbase_model: [org/a, org/b]\n---\n", None),
        ("README.md", "---\nbase_model: [org/a, /models/b]\n---\n", "base_model is '/models/b'"),
        ("README.md", "---\nbase_model: [org/a\n---\n", "metadata of README.md cannot be read"),
        ("README.md", "---\nbase_model:\nlicense: mit\n---\n", None),
        ("requirements.txt", "OURS\nsentencepiece", None),
        ("requirements.txt", "OURS\nFastAPI>=0.168", "FastAPI>=0.168"),
    ],
)
def test_what_would_fail_on_the_host_warns(adapter, capsys, name, text, warning):
    lora.edit_json(adapter, base_model_name_or_path="org/base")
    for unwanted in ("README.md", name):
        (adapter / unwanted).unlink(missing_ok=True)
    for folder in ("inner", "../other"):
        (adapter / folder).mkdir()
    (adapter / "../chat.jinja").write_text("{{ messages }}")
    if text is not None:
        (adapter / name).write_text(text.replace("OURS", (ROOT / "requirements.txt").read_text()))
    assert pack(adapter) == 0
    warnings = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Warning")]
    assert [warning in line for line in warnings] == [True] if warning else warnings == []


def test_a_folder_reached_through_a_link_keeps_its_inner_paths(adapter, trained, tmp_path):
    (tmp_path / "link").symlink_to(adapter)
    assert pack(tmp_path / "link", "--adapters", f"sql={shutil.copytree(trained, adapter / 'sql')}") == 0
    assert tomllib.loads((adapter / "endpoint.toml").read_text()) == {"adapters": {"sql": "sql"}}


def test_nothing_outside_the_folder_is_touched(adapter, tmp_path):
    assert pack(adapter) == 0
    as_earlier_release(adapter, "endpoint/../../outside.py", b"kept\n")
    as_earlier_release(adapter, "handler.py", b"blob\n")
    (adapter / "handler.py").rename(tmp_path / "blob")
    (adapter / "handler.py").symlink_to(tmp_path / "blob")
    assert pack(adapter) == 0
    assert (tmp_path / "outside.py").read_text() == "kept\n"
    assert (tmp_path / "blob").read_text() == "blob\n"
