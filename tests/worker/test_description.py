"""Worker descriptions."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_torch.model.errors import InputError
from agent_torch.model.worker import Worker
from agent_torch.worker.description import load_worker, worker_from, worker_names

A100 = {
    "os": "linux",
    "arch": "x86_64",
    "glibc": "2.35",
    "python": "3.11",
    "accelerator": "cuda",
    "driver": "550.90.07",
    "devices": ["8.0", "8.0"],
}
ABSENT = object()


def described(**changes):
    fields = {key: value for key, value in {**A100, **changes}.items() if value is not ABSENT}
    return worker_from(fields, "box.json")


def test_a_description_gives_its_worker():
    assert described() == Worker(**{**A100, "devices": ("8.0", "8.0")})


@pytest.mark.parametrize(
    ("changes", "field", "value"),
    [
        ({"os": " Linux "}, "os", "linux"),
        ({"os": "Win32"}, "glibc", None),
        ({"os": "Darwin", "macos": "14.5.1", "accelerator": "mps"}, "macos", "14.5"),
        ({"os": "macOS", "macos": 15, "accelerator": "cpu"}, "macos", "15.0"),
        ({"arch": "AMD64"}, "arch", "x86_64"),
        ({"arch": "arm64"}, "arch", "aarch64"),
        ({"python": "Python 3.10.4"}, "python", "3.10.4"),
        ({"python": "cp310"}, "python", "3.10"),
        ({"python": "3.13t"}, "free_threaded", True),
        ({"free-threaded": "True"}, "free_threaded", True),
        ({"glibc": None}, "glibc", None),
        ({"glibc": "musl"}, "glibc", None),
        ({"driver": 550}, "driver", "550"),
        ({"driver": ABSENT, "driver_cuda": 12.4}, "driver_cuda", "12.4"),
        (
            {"devices": ["sm_86", "SM_120", "sm_90a", 75, 8.0]},
            "devices",
            ("8.6", "12.0", "9.0", "7.5", "8.0"),
        ),
        ({"devices": "8.0, 9.0"}, "devices", ("8.0", "9.0")),
        ({"devices": []}, "devices", ()),
        ({"accelerator": "CPU"}, "devices", ()),
        ({"accelerator": "ROCm", "devices": ["GFX90A:sramecc+:xnack-"]}, "devices", ("gfx90a",)),
        (
            {"accelerator": "tpu", "devices": ["v5litepod-8", "TPU v4", "tpu7x"]},
            "devices",
            ("v5e", "v4", "7x"),
        ),
    ],
)
def test_other_spellings_are_understood(changes, field, value):
    assert getattr(described(**changes), field) == value


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"acelerator": "cuda"}, "did you mean accelerator"),
        ({"colour": "red"}, "unknown key"),
        ({"format": 1, "driver_cudaa": "12.4"}, "did you mean driver_cuda"),
        ({"format": 2}, "upgrade"),
        ({"python": 3.10}, "in quotes"),
        ({"glibc": 2.30}, "in quotes"),
        ({"python": "3"}, "3.11"),
        ({"python": ABSENT}, "`python` is missing"),
        ({"glibc": ABSENT}, "null for musl"),
        ({"os": "linus"}, "did you mean linux"),
        ({"os": "macos"}, "`macos` is missing"),
        ({"os": "macos", "macos": "14.5"}, "no cuda on macos"),
        ({"arch": "sparc"}, "x86_64 or aarch64"),
        ({"accelerator": ABSENT}, "`accelerator` is missing"),
        ({"driver": ABSENT}, "needs `driver`"),
        ({"driver": "12.4"}, "not of CUDA"),
        ({"devices": ABSENT}, "needs `devices`"),
        ({"devices": ["A100"]}, "compute capability"),
        ({"devices": [12]}, "compute capability"),
        ({"devices": ["8.0"] * 2000}, "limit"),
        ({"free_threaded": "perhaps"}, "true or false"),
        ({"OS": "windows"}, "two different values"),
    ],
)
def test_mistakes_are_named_with_the_file_and_the_fix(changes, words):
    with pytest.raises(InputError, match=r"^box\.json: ") as caught:
        described(**changes)
    assert words in str(caught.value)


def test_a_stored_description_may_have_fields_from_a_later_release():
    assert described(format=1, power_watts=80) == described(format=1.0) == described()


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("0123.tgfxsmv_ ", max_size=8),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=4,
)


@given(st.sampled_from([*A100, "format", "driver_cuda", "free_threaded"]), JSON_VALUES)
def test_any_value_is_refused_clearly_or_survives_a_round_trip(key, value):
    try:
        worker = described(**{key: value})
    except InputError as error:
        assert str(error).startswith("box.json: ")
    else:
        assert worker_from(worker.to_json(), "again") == worker


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    text = json.dumps(A100, indent=1).upper().replace("\n", "\r\n")
    (tmp_path / "box.json").write_bytes(text.encode(encoding))
    assert load_worker(str(tmp_path / "box.json")) == described()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", ":1: not valid JSON"),
        ('{\n"os": "linux",,}', ":2: not valid JSON"),
        ("[]", "an object with keys"),
        ("[" * 200_000, "not a worker description"),
        ('{"os": "linux", "os": "macos"}', "two different values"),
    ],
    ids=range(5),
)
def test_a_file_that_is_no_description_is_refused(tmp_path, text, words):
    (tmp_path / "box.json").write_text(text)
    with pytest.raises(InputError, match=words):
        load_worker(str(tmp_path / "box.json"))


def test_every_named_worker_loads_and_is_in_configs():
    folder = Path(__file__).parents[2] / "configs" / "workers"
    assert {"cpu", "t4", "a100", "h100", "mi300x", "tpu-v5e", "mac", "windows"} <= set(worker_names())
    for name in worker_names():
        assert load_worker(name) == load_worker(str(folder / f"{name}.json"))


def test_names_ignore_case_and_separators_and_a_slip_gets_a_suggestion():
    assert load_worker("RTX 4090").devices == ("8.9",)
    with pytest.raises(InputError, match="did you mean mi300x"):
        load_worker("mi300")


def test_a_file_outranks_a_name_but_a_folder_does_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("t4").write_text(json.dumps(A100))
    Path("mac").mkdir()
    assert (load_worker("t4"), load_worker("mac").os) == (described(), "macos")


def test_a_described_worker_imports_no_probe():
    code = (
        "import sys; from agent_torch.model.settings import Settings;"
        "from agent_torch.worker import worker_for; worker_for(Settings(worker='t4'));"
        "print(*(m for m in sys.modules if m.startswith('agent_torch.worker.')))"
    )
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert sorted(imported) == ["agent_torch.worker.description", "agent_torch.worker.spellings"]
