import json
import signal
import subprocess
import sys
import time

import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from endpoint.cli import main
from tests import tiny

BITS = ["--regex", "[01]{3}", "--alignment", "exact"]


@pytest.fixture
def generate(tiny_folder, capsys):
    def run(*arguments, model=tiny_folder):
        code = main(["generate", "--model", model, *map(str, arguments)])
        return code, *capsys.readouterr()

    return run


def records(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_grammar_and_schema_files_as_people_save_them(generate, tmp_path, encoding):
    (tmp_path / "g").write_bytes('# note\r\n\r\nroot ::= a a\r\na ::= "é"'.encode(encoding))
    (tmp_path / "s").write_bytes('{\r\n"const": "é"}'.encode(encoding))
    assert generate("hi", "--grammar", tmp_path / "g", "-n", 2)[:2] == (0, "éé\néé\n")
    assert json.loads(generate("hi", "--schema", tmp_path / "s")[1]) == "é"


def test_cut_off_text_is_flagged(generate):
    _, out, err = generate("hi", "--choice", "~~~~", "--max-new-tokens", 2)
    assert out == "~~\n"
    assert "ended by length and is not valid" in err


def test_a_bad_line_is_reported_and_the_others_run(generate, tmp_path):
    lines = [
        '"a\u2028b"',
        "",
        "{oops",
        '{"inputs": "b", "parameters": {"n": 1}}',
        '{"inputs": "c", "n": 5000000000, "stop": ""}',
    ]
    lines += [json.dumps("~" * 2000), '[{"role": "user", "content": "d"}]']
    (tmp_path / "in").write_text("\n".join(lines))
    code, out, err = generate("--input", tmp_path / "in", "--choice", "x", "-n", 2)
    assert code == 1
    assert [(r["line"], r["index"], r["generated_text"]) for r in records(out)] == [
        (line, index, "x") for line, index in ((1, 0), (1, 1), (4, 0), (7, 0), (7, 1))
    ]
    assert all(f"line {number}: " in err for number in (3, 5, 6))


def test_a_refused_request_leaves_the_output_file_alone(generate, tmp_path):
    (tmp_path / "out").write_text("precious")
    assert generate("hi", "--regex", "(", "--output", tmp_path / "out")[0] == 1
    assert generate("--input", tmp_path / "out", "--output", tmp_path / "out")[0] == 1
    assert (tmp_path / "out").read_text() == "precious"


def test_distinct_says_when_it_runs_out(generate):
    _, out, err = generate("hi", *BITS, "-n", 10, "--distinct", "--output", "-")
    assert len({record["generated_text"] for record in records(out)}) == 8
    assert records(out)[-1]["alignment"]["exhausted"]
    assert "no more strings" in err


def test_state_resumes_what_was_learned_and_appends(generate, tmp_path):
    arguments = [
        "hi",
        *BITS,
        "-n",
        1100,
        "--seed",
        1,
        "--state",
        tmp_path / "state",
        "--output",
        tmp_path / "out",
    ]
    code, _, err = generate(*arguments)
    assert code == 0
    assert "acceptance" in err
    assert generate(*arguments)[0] == 0
    found = records((tmp_path / "out").read_text())
    assert [record["index"] for record in found] == [*range(1100)] * 2
    assert found[1100]["alignment"]["attempts"] == 1 < found[0]["alignment"]["attempts"]
    assert found[1100]["alignment"]["valid_probability"] == pytest.approx(
        found[1099]["alignment"]["valid_probability"], rel=0.01
    )
    assert [r["generated_text"] for r in found[500:1100]] != [r["generated_text"] for r in found[1600:]]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "state"]


def test_state_is_refused_with_the_reason(generate, tmp_path):
    state, other = tmp_path / "state", tiny.save(tmp_path / "other", tiny.make_model(seed=1))
    generate("hi", *BITS, "--state", state)
    saved = state.read_bytes()
    assert "differs in: prompt" in generate("ho", *BITS, "--state", state)[2]
    assert "differs in: temperature" in generate("hi", *BITS, "--temperature", 2, "--state", state)[2]
    assert "differs in: grammar" in generate("hi", "--regex", "a", "--alignment", "smc", "--state", state)[2]
    assert "differs in: model" in generate("hi", *BITS, "--state", state, model=other)[2]
    assert "mask learns nothing" in generate("hi", "--regex", "a", "--state", state)[2]
    assert state.read_bytes() == saved

    with safe_open(state, "numpy") as file:
        save_file(load_file(state), tmp_path / "newer", file.metadata() | {"version": "2"})
    assert "format version 2" in generate("hi", *BITS, "--state", tmp_path / "newer")[2]
    for data, reason in (
        (saved[:-1] + bytes([saved[-1] ^ 1]), "damaged"),
        (saved[:50], "not a readable state"),
    ):
        state.write_bytes(data)
        assert reason in generate("hi", *BITS, "--state", state)[2]
        assert state.read_bytes() == data


def test_ctrl_c_loses_no_finished_sample(generate, tiny_folder, tmp_path):
    output, arguments = tmp_path / "out", ["hi", *BITS, "--state", str(tmp_path / "state")]
    command = [sys.executable, "-m", "endpoint", "generate", "--model", tiny_folder, *arguments]
    with subprocess.Popen(
        [*command, "-n", "100000000", "--output", output], stderr=subprocess.PIPE, text=True
    ) as process:
        while process.poll() is None and not (output.exists() and output.stat().st_size > 20_000):
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=60)[1]
    found = records(output.read_text())
    assert process.returncode == 130
    assert [record["index"] for record in found] == list(range(len(found)))
    assert f" {len(found)}/100000000" in errors
    resumed = records(generate(*arguments, "--output", "-")[1])[0]
    assert (
        resumed["alignment"]["valid_probability"][1] <= found[-1]["alignment"]["valid_probability"][1] * 1.001
    )
