import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent_torch.fleet.plain_hocon import read_plain
from agent_torch.settings.hocon import read_hocon

KEYS = [
    "a",
    "b",
    "gpu-1",
    "x_y",
    "7",
    "true",
    '"a"',
    '"c"',
    '"host.example.com"',
    '"w:0"',
    '"u@h"',
    "includes",
]
SCALARS = [
    *("t4", "x86_64", "tpu-v5e", "workers/a.json", "550.90.07", "3.10", "12", "007", "true", "false", "null"),
    *('"3.10"', '"a b"', '" a "', '"#x"', '"a//b"', '"${x}"', '"é"', '"10s"', '"true"', "on", "e5"),
]
ODD = ["10s", "1e5", "True", "null-x", "a b", "a//b", '""', '"a\\n"', "${a}", "-1", "1.", ".5", "a.b", "+="]
SEPARATORS = [",", "\n", ", ", ",\n", "\n\n", " # a: [\n", ", // }\n", "\n# c\n", "\t\n  ", "#\n"]
ASSIGNMENTS = [":", ": ", " = ", "=\t"]
PADDING = ["", " ", "\n", " # c\n"]


@st.composite
def values(draw, depth):
    shape = draw(st.sampled_from(["scalar", "scalar", "list", "object"] if depth else ["scalar"]))
    if shape == "scalar":
        return draw(st.sampled_from(SCALARS))
    if shape == "object":
        return "{" + draw(fields(depth - 1)) + "}"
    return "[" + draw(joined(draw(st.lists(values(depth - 1), max_size=3)))) + "]"


@st.composite
def fields(draw, depth):
    pairs = []
    for key in draw(st.lists(st.sampled_from(KEYS), max_size=4, unique=True)):
        value = draw(values(depth))
        pairs.append(key + draw(st.sampled_from(ASSIGNMENTS + [" ", ""] * value.startswith("{"))) + value)
    return draw(joined(pairs))


@st.composite
def joined(draw, items):
    text = "".join(item + draw(st.sampled_from(SEPARATORS)) for item in items[:-1])
    last = items[-1] + draw(st.sampled_from(["", " ", *SEPARATORS])) if items else ""
    return draw(st.sampled_from(PADDING)) + text + last


@st.composite
def documents(draw):
    """Mostly plain ones, some with a piece of anything put anywhere."""
    text = draw(st.sampled_from(["%s", "{%s}", "# c\n{%s}\n"])) % draw(fields(3))
    if draw(st.booleans()):
        at = draw(st.integers(0, len(text)))
        text = (
            text[:at]
            + draw(st.sampled_from([*ODD, *'{}[],:"#/ \n\t.']))
            + text[at + draw(st.integers(0, 1)) :]
        )
    return text


@pytest.fixture(scope="module")
def pyhocon(tmp_path_factory):
    def read(text):
        file = tmp_path_factory.getbasetemp() / "document.conf"
        file.write_text(text, "utf-8")
        return read_hocon(file)

    return read


@settings(max_examples=150)
@given(text=documents())
def test_whatever_it_reads_is_what_pyhocon_reads(pyhocon, text):
    """Compared as text, so that 1, 1.0 and true differ, and so does the order of keys."""
    plain = read_plain(text)
    assert plain is None or repr(plain) == repr(pyhocon(text))


def test_the_example_fleet_and_its_json_are_plain(pyhocon):
    text = (Path(__file__).parents[2] / "configs" / "fleet.conf").read_text()
    fleet = pyhocon(text)
    assert read_plain(text) == fleet
    assert read_plain(json.dumps(fleet)) == read_plain(json.dumps(fleet, indent=2)) == fleet


@pytest.mark.parametrize(
    "text",
    [
        "a: 1\na: 2",
        "a.b: 1",
        'include "x"',
        "a: {b: 1} {c: 2}",
        "a {",
        "a: [1}",
        "[1]",
        *(f"a: {x}" for x in ODD[:-2]),
    ],
)
def test_anything_else_is_left_to_pyhocon(text):
    assert read_plain(text) is None


def test_deep_nesting_is_left_to_pyhocon():
    assert read_plain("a: " + "[" * 10_000) is None
