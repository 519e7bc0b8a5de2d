import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import wait
from contextlib import redirect_stdout

import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from endpoint.cli.batch import runner
from tests import tiny
from tests.cli.commands import records, signal_when
from tests.families import tokenizer_of

BITS = ["--regex", "[01]{3}", "--alignment", "exact"]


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
    assert generate("hi", "--regex", "(", "--overwrite", "--output", tmp_path / "out")[0] == 1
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


def test_the_first_releases_state_of_a_thinking_model_goes_on_whole(release, generate, tmp_path):
    template = tiny.CHATML.replace("assistant\n", "assistant\n<think>\n")
    tokenizer = tokenizer_of(template, also="</think>", markers="added")
    model = tiny.save(tmp_path / "thinks", tiny.make_model(vocab_size=len(tokenizer)), tokenizer)
    arguments = ["hi", *BITS, "-n", 200, "--state", tmp_path / "state", "--output", tmp_path / "out"]
    release("8a04faa", "-m", "endpoint", "generate", "--model", model, "--native", "off", *arguments)
    code, _, err = generate(*arguments, model=model)
    assert (code, "without closing the model's thought" in err) == (0, True)
    found = [record["alignment"] for record in records((tmp_path / "out").read_text())]
    assert found[200]["attempts"] == 1 < found[0]["attempts"]
    assert found[200]["valid_probability"] == pytest.approx(found[199]["valid_probability"], rel=0.01)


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


def test_ctrl_c_loses_no_finished_sample(generate, tmp_path):
    output, arguments = tmp_path / "out", ["hi", *BITS, "--state", tmp_path / "state"]
    with signal_when(lambda: output.exists() and output.stat().st_size > 20_000, signal.SIGINT):
        code, _, errors = generate(*arguments, "-n", 100_000_000, "--output", output)
    found = records(output.read_text())
    assert code == 130
    assert [record["index"] for record in found] == list(range(len(found)))
    assert f" {len(found)}/100000000" in errors
    resumed = records(generate(*arguments, "--output", "-")[1])[0]
    assert (
        resumed["alignment"]["valid_probability"][1] <= found[-1]["alignment"]["valid_probability"][1] * 1.001
    )


def test_a_running_job_keeps_its_files_to_itself_and_its_state_outlives_sigkill(
    generate, tiny_folder, tmp_path
):
    output, state = tmp_path / "out", tmp_path / "state"
    arguments = ["hi", *BITS, "--state", state, "--output", output]
    command = [sys.executable, "-m", "endpoint", "generate", "--model", tiny_folder, *arguments]
    with subprocess.Popen([*command, "-n", "100000000"], stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None and not (output.exists() and output.read_text().count("\n") > 2000):
                time.sleep(0.05)
            (link := tmp_path / "link").symlink_to(output)
            for flag, file in (("--output", output), ("--output", link), ("--state", state)):
                code, _, errors = generate("hi", *BITS, flag, file)
                assert (code, f"{file}: is in use by another run" in errors) == (1, True)
        finally:
            process.kill()
    assert len(load_file(state)["nodes"]) > 1

    whole, _, _ = output.read_text().rpartition("\n")
    output.write_text(whole + '\n{"index": 12, "genera')
    assert generate(*arguments)[0] == 0
    *before, added = records(output.read_text())
    assert before == records(whole)
    assert added["alignment"]["valid_probability"][1] < before[0]["alignment"]["valid_probability"][1]


def test_an_unread_pipe_pauses_the_job_but_not_the_model_thread_and_sigterm_ends_the_wait(
    generate, monkeypatch
):
    answered, delivered, deliver = [], [], runner._Runner._deliver
    monkeypatch.setattr(runner._Runner, "_deliver", lambda *a: (deliver(*a), delivered.append(a[0])))
    monkeypatch.setattr(runner, "_MOST_EVENTS", 16)

    def has_stalled():
        count = len(delivered)
        time.sleep(0.5)
        if stalled := 500 < count == len(delivered):
            answered.append(delivered[0]._service._engine.call(lambda: True))
            wait(answered, timeout=10)
            answered[:] = [answered[0].done()]
        return stalled

    reader, writer = os.pipe()
    with open(reader) as unread:
        with open(writer, "w") as pipe, redirect_stdout(pipe), signal_when(has_stalled, signal.SIGTERM):
            assert generate("hi", "--choice", "x", "-n", 100_000_000, "--output", "-")[0] == 130
        found = records(unread.read())
    assert answered == [True]
    assert [record["index"] for record in found] == list(range(len(found)))


def test_a_closed_stdout_is_said_and_a_file_needs_none(generate, tmp_path):
    with redirect_stdout(None):
        code, _, errors = generate("hi", "--choice", "x")
        assert (code, errors.count("\n"), "stdout: is closed" in errors) == (1, 1, True)
        assert generate("hi", "--choice", "x", "--output", tmp_path / "out")[0] == 0
    assert records((tmp_path / "out").read_text())[0]["generated_text"] == "x"


def test_the_flags_for_reasoning_reach_the_model(generate, tmp_path):
    opening = "{% if add_generation_prompt and enable_thinking is not false %}<think>\n{% endif %}"
    tokenizer = tiny.make_tokenizer(tiny.CHATML + opening)
    tokenizer.add_tokens(["<think>", "</think>"])
    model = tiny.save(tmp_path, tiny.make_model(vocab_size=len(tokenizer)), tokenizer)

    def reply(*flags):
        (record,) = records(generate("hi", "--choice", "x", "--details", *flags, model=model)[1])
        assert record["generated_text"] == "x"
        return record

    thinking = reply("--enable-thinking", "--max-reasoning-tokens", 4, "--stop-token-ids", "0,1")
    assert thinking["reasoning_content"] and thinking["details"]["reasoning_tokens"] < 10
    assert "reasoning_content" not in reply("--enable-thinking", "false")
    assert "reasoning_content" not in reply("--chat-template-kwargs", '{"enable_thinking": false}')
