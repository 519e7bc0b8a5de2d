import pytest

from endpoint import SetupError
from endpoint.settings import load_settings


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_arguments_beat_variables_which_beat_the_file(tmp_path, monkeypatch, encoding):
    text = 'max-n = 1\r\nMAX_TIME = 1\r\n\r\nquantization = "4BIT"\r\n'
    text += 'compile = false\r\n[adapters]\r\nsql = "sql"'
    (tmp_path / "endpoint.toml").write_bytes(text.encode(encoding))
    (tmp_path / "sql").mkdir()
    monkeypatch.setenv("ENDPOINT_MAX_N", "2")
    monkeypatch.setenv("ENDPOINT_MAX_TIME", "2")
    settings = load_settings(str(tmp_path), max_n=3, max_time=None)
    assert (settings.max_n, settings.max_time, settings.quantization, settings.compile) == (
        3,
        2,
        "4bit",
        "off",
    )
    assert settings.adapters == {"sql": str(tmp_path / "sql")}


@pytest.mark.parametrize("value", ["a=x, b=y", '{"a": "x", "b": "y"}', {"a": "x", "b": "y"}])
def test_adapters_in_each_form(value):
    assert load_settings(adapters=value).adapters == {"a": "x", "b": "y"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"quantisation": "4bit"}, "did you mean 'quantization'"),
        ({"quantization": "3bit"}, "auto, none, 4bit, 8bit"),
        ({"max_n": -1}, "max_n must be above 0"),
        ({"adapters": "x"}, "names to paths"),
        ({"adapters": "a=x,a=y"}, "one name twice"),
    ],
)
def test_bad_settings_name_their_cause(arguments, message):
    with pytest.raises(SetupError, match=message):
        load_settings(**arguments)


def test_a_broken_file_names_its_line(tmp_path):
    (tmp_path / "endpoint.toml").write_text("max_n = 1\nquantization = 4bit")
    with pytest.raises(SetupError, match="line 2"):
        load_settings(str(tmp_path))


def test_a_hosts_own_variable_only_warns_and_the_key_is_never_shown(monkeypatch, caplog):
    monkeypatch.setenv("ENDPOINT_URL", "elsewhere")
    monkeypatch.setenv("ENDPOINT_API_KEY", "hush")
    settings = load_settings()
    assert settings.api_key == "hush"
    assert "ENDPOINT_URL" in caplog.text
    assert "hush" not in repr(settings) + caplog.text


@pytest.mark.parametrize(
    ("typed", "meant"), [("APIKEY", "API_KEY"), ("ADAPTER", "ADAPTERS"), ("QUANTISATION", "QUANTIZATION")]
)
def test_a_misspelt_variable_stops_the_start(monkeypatch, typed, meant):
    monkeypatch.setenv(f"ENDPOINT_{typed}", "hush")
    with pytest.raises(SetupError, match=f"write ENDPOINT_{meant}$"):
        load_settings()


def test_a_hosts_own_variables_do_not(monkeypatch):
    for name in (
        "ID",
        "NAME",
        "URL",
        "HOST",
        "PORT",
        "TOKEN",
        "TYPE",
        "REGION",
        "MODEL_ID",
        "BASE_URL",
        "API_URL",
    ):
        monkeypatch.setenv(f"ENDPOINT_{name}", "x")
    assert load_settings().model is None
