import pytest

from endpoint.cli.batch.notes import Notes
from endpoint.cli.batch.rows import read_rows
from endpoint.errors import RequestError

PLAIN = 'id,text,note\n007,"a, b; ""c""\nd",x\n8,  café,\n'
CELLS = [{"text": 'a, b; "c"\nd', "id": "007"}, {"text": "  café", "id": "8"}]


@pytest.fixture
def read(tmp_path):
    def run(content, name="rows.csv", prompt="text", columns=("id",), encoding=None):
        (file := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_rows(str(file), prompt, columns, Notes(), encoding)

    return run


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.replace("\n", "\r").rstrip(),
        'id\ttext\tnote\n007\t"a, b; ""c""\nd"\tx\n8\t  café\t\n'.encode("utf-16"),
        'sep=;\nid;text;note\n007;"a, b; ""c""\nd";x\n;;\n8;  café;\n;;\n',
        "Text\nExported,today\n\n" + PLAIN + "   \n\n",
        PLAIN.replace("id,text,note", 'ID ,Text ,"a\nnote"'),
        '"id", "text", "note"\n007, "a, b; ""c""\nd", x\n8, "  café", \n',
        'id,text,note\n007,"a, b; ""c""\nd",x,\n8,  café,,\n',
        ',id,text,\n0,007,"a, b; ""c""\nd",\n1,8,  café\n',
    ],
)
@pytest.mark.parametrize("name", ["rows.CSV", "rows.txt"])
def test_a_table_as_spreadsheets_save_it(read, content, name):
    assert [row.cells for row in read(content, name)] == CELLS


def test_a_row_has_the_number_of_the_line_that_it_begins_on(read):
    assert [row.line for row in read("Tickets\n\n" + PLAIN)] == [4, 6]


def test_one_column_keeps_its_commas_and_may_be_long(read):
    rows = read(f'text\na, b; c\n"d, ""e"""\n{"x" * 200_000}\n', columns=())
    assert [row.cells["text"] for row in rows] == ["a, b; c", 'd, "e"', "x" * 200_000]


def test_an_unquoted_separator_or_line_break_is_reported(read, capsys):
    rows = read("id,text,note\n1,a, b,\n2,fine,\n3,cut\n")
    assert [row.line for row in rows] == [3, 4]
    errors = capsys.readouterr().err
    assert "line 2: has more cells" in errors
    assert "line 4: warning: has fewer cells" in errors


def test_a_windows_code_page_is_named_and_never_guessed(read):
    with pytest.raises(RequestError, match=r"line 4 is not UTF-8.*--encoding cp1252"):
        read(PLAIN.encode("cp1252"))
    assert [row.cells for row in read(PLAIN.encode("cp1252"), encoding="cp1252")] == CELLS


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (PLAIN, {"prompt": "ticket"}, "no column 'ticket'; its columns are 'id', 'text', 'note'"),
        (PLAIN, {"prompt": None}, "--prompt-column: must name"),
        (PLAIN, {"name": "rows.xlsx"}, "save it as CSV"),
        (PLAIN, {"encoding": "klingon"}, "'klingon' is not known"),
        ("id,text,text\n1,a,b\n", {}, "2 columns named 'text'"),
        ('id,text\n1,a\n2,"b\n3,c\n', {}, "line 3 is not valid CSV"),
        ("id,text\n", {}, "a header and no rows"),
        (",,\n,,\n", {}, "no column 'text'"),
        ("\n", {}, "is empty"),
        ('{"text": "a", "key": 1}', {"name": "rows"}, "no column 'id'; its columns are 'text', 'key'"),
        ('[{"text": "a", "id": 1}]', {"name": "rows.json"}, "one JSON document"),
        ('[\n"a",\n"b"\n]', {"name": "rows.json", "prompt": None, "columns": ()}, "one JSON document"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(read, content, options, cause):
    with pytest.raises(RequestError, match=cause):
        read(content, **options)


def test_warnings_of_one_kind_are_counted_and_not_all_printed(capsys):
    notes = Notes()
    for line in range(1, 101):
        notes.warn(line, f'the model wanted "{line}"')
    notes.warn(7, "another kind")
    notes.close()
    *first, other, rest = capsys.readouterr().err.splitlines()
    assert (len(first), other) == (3, "line 7: warning: another kind")
    assert rest == 'line 4: warning: the model wanted "4" (and 96 more like it)'


@pytest.mark.parametrize("after", [[], ["fox", "a, b", "dog"]])
def test_a_prompt_that_ends_in_the_name_of_the_only_column_is_no_header(read, after, capsys):
    prompts = ["hello", "Call, mail, text", *after]
    assert [row.cells["text"] for row in read("\n".join(["text", *prompts]), columns=())] == prompts
    assert capsys.readouterr().err == ""


def test_a_title_that_is_named_like_the_column_is_no_header(read):
    assert [row.cells["text"] for row in read("Text\n" + PLAIN, columns=())] == [c["text"] for c in CELLS]
