import pytest

from agent_torch.model.errors import InputError
from agent_torch.settings.hocon import read_hocon


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "main.conf").write_bytes(text.encode(encoding))
        return read_hocon(tmp_path / "main.conf")

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_gives_plain_data_however_it_was_saved(read, encoding):
    data = read('# café\r\na.b: [1, {c: x y}]\r\n"d.e": null\r\nf: ${a.b}  # end', encoding)
    assert data == {"a": {"b": [1, {"c": "x y"}]}, "d.e": None, "f": [1, {"c": "x y"}]}
    assert (type(data["a"]), type(data["f"]), type(data["f"][1]["c"])) == (dict, list, str)


def test_an_empty_file_is_empty(read):
    assert read("") == {}


def test_files_are_included_relative_to_the_includer(read, tmp_path):
    (tmp_path / "part.conf").write_text("b: ${a}", encoding="utf-16")
    assert read('a: 1\ninclude "part.conf"\ninclude "absent.conf"') == {"a": 1, "b": 1}


@pytest.mark.parametrize("form", ['"%s"', 'url("%s")', 'required(url("%s"))'])
@pytest.mark.parametrize("nested", [False, True])
def test_an_included_url_is_refused_and_never_fetched(read, tmp_path, index, form, nested):
    line = "include " + form % f"{index.origin}/more.conf"
    (tmp_path / "part.conf").write_text(line)
    with pytest.raises(InputError, match="never fetched"):
        read('include "part.conf"' if nested else line)
    assert index.requests == []


def test_a_key_with_very_many_dots_is_read_or_refused_clearly(read):
    """The depth at which reading stops depends on the Python."""
    try:
        assert "a" in read("a." * 700 + "a: 1")
    except InputError as error:
        assert "nested too deeply" in str(error)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nsecret: hunter!2", r"main\.conf:2: not valid HOCON"),
        ("a { b: 1", "not valid HOCON"),
        ("a: ${NO_SUCH_VARIABLE}", "NO_SUCH_VARIABLE"),
        ("[1]", "holds a list"),
        ('include "main.conf"', "includes itself"),
        ('include required("absent.conf")', r"cannot read .*absent\.conf"),
        ("a: " + "[" * 2000, "nested too deeply"),
        ("#" * 2**20 + "#", "larger than the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_gets_a_clear_error(read, text, message):
    with pytest.raises(InputError, match=message) as raised:
        read(text)
    assert "hunter" not in str(raised.value)


def test_an_error_never_quotes_a_block(tmp_path):
    file = tmp_path / "clearml.conf"
    file.write_text("api_server:\napi { secret_key: hunter2 }\n")
    with pytest.raises(InputError, match="not valid HOCON") as error:
        read_hocon(file)
    assert "hunter2" not in str(error.value)
