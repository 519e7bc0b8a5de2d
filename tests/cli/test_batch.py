import csv
import json
import resource
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

from endpoint.cli import main
from endpoint.cli.batch.sinks import FileSink
from endpoint.engine.batching import Batching
from endpoint.errors import GenerationError
from endpoint.events import Ended, Failed, Finished
from endpoint.service import Service
from tests import tiny
from tests.cli.commands import records

DIGITS = ["--regex", "[0-9]{6}", "--temperature", 1]


@pytest.fixture
def job(tmp_path):
    """The arguments of a job of 40 rows, and its output."""
    (folder := tmp_path / "job").mkdir()
    (folder / "in.csv").write_text("id,text\n" + "".join(f"{row:03},hello {row}\n" for row in range(40)))
    columns = ["--prompt-column", "text", "--keep", "id", "--max-batch-size", 4]
    return ["--input", folder / "in.csv", *columns, *DIGITS, "--output", folder / "out"], folder / "out"


@contextmanager
def after_line(number, action):
    write, written = FileSink.write, []

    def counted(sink, text):
        write(sink, text)
        written.append(text)
        if len(written) == number:
            action()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FileSink, "write", counted)
        yield


def interrupted(number):
    return after_line(number, lambda: signal.raise_signal(signal.SIGTERM))


def labels(output):
    return [(record["id"], record["index"]) for record in records(output.read_text())]


def test_an_interrupted_job_goes_on_and_a_finished_one_is_kept(generate, job):
    arguments, output = job
    with interrupted(9):
        assert generate(*arguments, "-n", 2)[0] == 130
    before = output.read_text()
    assert 9 <= before.count("\n") < 80
    code, _, errors = generate(*arguments, "-n", 2, "--max-batch-size", 8)
    assert (code, "80/80" in errors) == (0, True)
    finished = output.read_text()
    assert finished.startswith(before)
    assert labels(output) == [(f"{row:03}", index) for row in range(40) for index in (0, 1)]
    assert sorted(file.name for file in output.parent.iterdir()) == ["in.csv", "out"]

    code, _, errors = generate(*arguments, "-n", 2, model="no/model-is-loaded")
    assert (code, "--overwrite" in errors, output.read_text()) == (1, True, finished)
    assert generate(*arguments, "-n", 2, "--overwrite")[0] == 0
    assert len(labels(output)) == 80
    assert not output.read_text().startswith(before)


@pytest.mark.parametrize("options", [["-n", 2], ["-n", 3, "--distinct"]])
def test_the_files_that_a_killed_job_leaves_give_the_same_seeded_result(generate, job, tmp_path, options):
    arguments, output = job
    with after_line(7, lambda: shutil.copytree(output.parent, tmp_path / "killed")):
        generate(*arguments, *options, "--seed", 1)
    whole = [(record["id"], record["generated_text"]) for record in records(output.read_text())]
    shutil.copytree(tmp_path / "killed", output.parent, dirs_exist_ok=True)
    with output.open("a") as file:
        file.write('{"line": 5, "ind')
    code, _, errors = generate(*arguments, *options, "--seed", 1)
    assert (code, "going on" in errors) == (0, True)
    assert [(record["id"], record["generated_text"]) for record in records(output.read_text())] == whole


@pytest.mark.parametrize("change", ["flag", "setting", "row", "model"])
def test_another_jobs_unfinished_file_is_replaced_only_with_overwrite(
    generate, job, tiny_folder, tmp_path, change
):
    arguments, output = job
    model = str(shutil.copytree(tiny_folder, tmp_path / "model"))
    with interrupted(5):
        generate(*arguments, model=model)
    before = output.read_text()
    if change == "row":
        arguments[1].write_text(arguments[1].read_text().replace("hello 0", "goodbye"))
    if change == "model":
        tiny.save(model, tiny.make_model(seed=1))
    extra = {"flag": ["--top-k", 300], "setting": ["--json-whitespace", 3]}.get(change, [])
    code, _, errors = generate(*arguments, *extra, model=model)
    assert (code, "--overwrite" in errors, output.read_text()) == (1, True, before)
    assert generate(*arguments, *extra, "--overwrite", model=model)[0] == 0
    assert len(labels(output)) == 40
    assert not output.read_text().startswith(before)


@pytest.mark.parametrize(
    ("taken", "command"),
    [
        ("out", "generate hi --output out"),
        ("out", "generate hi --state new --alignment exact --output out"),
        ("out.csv", "generate --input in.csv --prompt-column text --output out.csv"),
        (".out.csv.jsonl", "generate --input in.csv --prompt-column text --output out.csv"),
        ("out", "eval --input in.csv --prompt-column text --expected y --output out"),
        ("out", "eval --input in.csv --prompt-column text --expected y --report out"),
    ],
)
def test_no_command_erases_other_results(taken, command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("in.csv").write_text("text,y\n" + "".join(f"hi {row},a\n" for row in range(200)))
    Path(taken).write_text("precious")
    assert main([*command.split(), "--choice=a", "--choice=b", "--model=no/model-is-loaded"]) == 1
    assert "pass --overwrite" in capsys.readouterr().err
    assert {file.name for file in tmp_path.iterdir()} == {"in.csv", taken}
    assert Path(taken).read_text() == "precious"


def test_jobs_that_an_earlier_release_left_unfinished_go_on(release, generate, job, tiny_folder):
    arguments, output = job
    tool = {"name": "f", "parameters": {"type": "object"}}
    chat = [{"role": "system", "content": "x"}, {"role": "user", "content": "hi"}]
    payloads = [{"inputs": chat, "seed": 1, "stop": "z"}, {"inputs": ["a", "b"], "logit_bias": {"5": 1}}]
    payloads += [{"inputs": "hi", "tools": [tool], "tool_choice": "none"}, *["hello"] * 30]
    output.with_name("in.jsonl").write_text("\n".join(map(json.dumps, payloads)))
    table, lines = output.with_name("out.csv"), output.with_name("out.jsonl")
    jobs = {
        output: arguments,
        output.with_name(".out.csv.jsonl"): [*arguments[:-1], table],
        lines: ["--input", output.with_name("in.jsonl"), "--max-new-tokens", 2, "--output", lines],
    }
    script = f"""
from endpoint.cli import main
from endpoint.cli.batch.sinks import FileSink

def write_one_line(sink, text, write=FileSink.write):
    write(sink, text)
    raise KeyboardInterrupt

FileSink.write = write_one_line
for job in {[list(map(str, each)) for each in jobs.values()]}:
    assert main(["generate", "--model", {tiny_folder!r}, *job]) == 130
"""
    release("e4e2f5c", "-c", script)
    first = {file: records(file.read_text())[0] for file in jobs}
    for each in jobs.values():
        code, _, errors = generate(*each)
        assert (code, "going on" in errors) == (0, True)
    for file, count in ((output, 40), (lines, 34)):
        found = records(file.read_text())
        assert (found[0], len(found)) == (first[file], count)
    assert table.read_text().count("\n") == 41


def test_a_full_disk_gives_one_line_and_leaves_whole_lines(generate, job):
    arguments, output = job
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with after_line(1, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))):
            code, _, errors = generate(*arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (code, errors.splitlines()[-1]) == (
        1,
        f"endpoint generate: {output}: cannot be written: File too large",
    )
    before = output.read_text()
    assert before.endswith("}\n") and len(before) < 1000
    assert generate(*arguments)[0] == 0
    assert output.read_text().startswith(before)
    assert labels(output) == [(f"{row:03}", 0) for row in range(40)]


def test_only_the_lines_on_which_the_model_failed_run_again(generate, job, monkeypatch):
    arguments, output = job
    start = Service.start

    def faulty(service, requests, deliver, *options):
        if requests[0].prompt != "hello 3":
            return start(service, requests, deliver, *options)
        deliver(Failed(error=GenerationError("out of memory")))
        return lambda: None

    with monkeypatch.context() as patch:
        patch.setattr(Service, "start", faulty)
        code, _, errors = generate(*arguments)
    assert (code, "line 5: out of memory" in errors) == (1, True)
    before = output.read_text()
    assert generate(*arguments)[0] == 0
    assert [record["id"] for record in records(output.read_text().removeprefix(before))] == ["003"]


def test_a_row_that_failed_between_its_samples_gets_each_of_them_once(generate, job, monkeypatch):
    arguments, output = job
    start = Service.start

    def faulty(service, requests, deliver, *options):
        def without_the_second_sample(event):
            if isinstance(event, Ended):
                deliver(Failed(error=GenerationError("out of memory")))
            elif not (isinstance(event, Finished) and event.index == 1):
                deliver(event)

        is_hit = requests[0].prompt == "hello 3"
        return start(service, requests, without_the_second_sample if is_hit else deliver, *options)

    with monkeypatch.context() as patch:
        patch.setattr(Service, "start", faulty)
        assert generate(*arguments, "-n", 3)[0] == 1
    assert generate(*arguments, "-n", 3)[0] == 0
    assert sorted(labels(output)) == [(f"{row:03}", index) for row in range(40) for index in range(3)]


def test_own_columns_get_one_short_message_and_keep_carries_them(generate, tmp_path):
    rows = [{"inputs": "hi", "id": row, "expected": {"a": [row]}, "index": "mine"} for row in range(50)]
    (file := tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    code, out, errors = generate("--input", file, "--choice", "x")
    assert (code, out, errors.count("\n")) == (1, "", 1)
    assert "--keep" in errors and len(errors) < 200

    code, out, errors = generate(
        "--input", file, "--choice", "x", "--keep", "id,expected", "--keep", "index,inputs"
    )
    assert (code, "kept as input_index" in errors) == (0, True)
    kept = {"id": 7, "expected": {"a": [7]}, "input_index": "mine", "inputs": "hi", "index": 0, "line": 8}
    assert records(out)[7].items() >= kept.items()


def test_a_system_message_goes_before_each_prompt_and_an_empty_prompt_is_reported(generate, tmp_path):
    chat = [{"role": "system", "content": "the fox"}, {"role": "user", "content": "hi"}]
    rows = [{"q": "hi", "n": "not an option here"}, {"q": chat}, {"q": " "}, {"other": 1}]
    (file := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    arguments = ["--input", file, "--prompt-column", "q", "--max-new-tokens", 8]
    code, out, errors = generate(*arguments, "--system", "the fox")
    plain, own = [record["generated_text"] for record in records(generate(*arguments)[1])]
    assert [record["generated_text"] for record in records(out)] == [own, own] != [plain, own]
    assert (code, "line 3: q: is empty" in errors, "line 4: q: is empty" in errors) == (1, True, True)


def test_a_table_survives_an_interruption_and_its_text_is_never_a_formula(generate, tmp_path):
    texts = ["=1+1", "+cmd", "-2+3", " @SUM(A1)", "\tx", "-1.5", 'é;=1,"b"\nc', *map(str, range(30))]
    with (file := tmp_path / "in.csv").open("w", newline="") as table:
        csv.writer(table).writerows([["=text"], *([text] for text in texts)])
    output = tmp_path / "out.csv"
    arguments = ["--input", file, "--prompt-column", "=text", "--keep", "=text", "--choice", "=A1"]
    arguments += ["--output", output, "--max-batch-size", 2]
    with interrupted(2):
        assert generate(*arguments)[0] == 130
    assert "going on" in generate(*arguments)[2]
    with output.open(encoding="utf-8-sig", newline="") as table:
        rows = list(csv.DictReader(table))
    assert [row["'=text"] for row in rows] == [f"'{text}" for text in texts[:5]] + texts[5:]
    assert {(row["generated_text"], row["valid"]) for row in rows} == {("'=A1", "true")}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "out.csv"]


def test_a_long_line_does_not_hold_up_the_rows_beside_it(generate, tmp_path, monkeypatch):
    steps, step = [], Batching.step
    monkeypatch.setattr(Batching, "step", lambda *arguments: (steps.append(1), step(*arguments))[1])
    lengths = [100 if row % 32 == 0 else 2 for row in range(256)]
    lines = [{"inputs": "hi", "min_new_tokens": length, "max_new_tokens": length} for length in lengths]
    (file := tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    out = generate("--input", file, "--max-batch-size", 32, "--draft-tokens", 0)[1]
    assert [record["line"] for record in records(out)] == list(range(1, 257))
    # One long line after another would take 800 steps.
    assert 100 <= len(steps) < 400


def test_no_kept_column_is_lost_to_a_name_that_the_output_needs(generate, tmp_path):
    names = "valid,input_valid,probability x"
    (file := tmp_path / "in.csv").write_text(f"text,{names}\nhi,A,B,C\n")
    arguments = [
        "--input",
        file,
        "--prompt-column",
        "text",
        "--keep",
        names,
        "--output",
        tmp_path / "out.csv",
    ]
    assert generate(*arguments, "--choice", "x", "--probabilities")[0] == 0
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as table:
        [row] = csv.DictReader(table)
    kept = {"input_input_valid": "A", "input_valid": "B", "input_probability x": "C"}
    assert row.items() >= (kept | {"valid": "true", "probability x": "1.0"}).items()
