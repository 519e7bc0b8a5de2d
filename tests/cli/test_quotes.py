import json

from tests.test_quotes import QUOTE, record


def test_a_job_quotes_each_row_from_its_own_source(generate, tmp_path):
    (schema := tmp_path / "schema.json").write_text(json.dumps(record(a=QUOTE)))
    rows = [{"inputs": "cat"}, {"inputs": "Go.", "quote_from": "  horse"}]
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    code, out, _ = generate("--input", file, "--schema", schema, "--max-new-tokens", 30)
    spans = {line["line"]: line["quotes"]["/a"] for line in map(json.loads, out.splitlines())}
    assert (code, spans) == (0, {1: {"start": 0, "end": 3}, 2: {"start": 2, "end": 7}})
