"""conda's packages keep their versions, their kind of build and their channels."""

import pytest

from agent_torch import InputError
from agent_torch.model.line import Provenance
from agent_torch.record.conda_env import with_conda_list, with_condas_pins
from agent_torch.record.formats import read_document, read_record


def environment(*specs, channels=()):
    return f"channels: [{', '.join(channels)}]\ndependencies:\n" + "".join(f"  - {spec}\n" for spec in specs)


def lines_of(text):
    return [line.code for line in read_record(text).flattened()]


@pytest.mark.parametrize(
    ("specs", "lines"),
    [
        (["acme=1.0|1.1"], ["acme>=1.0,<1.2"]),
        (["pytorch 2.3.*|2.1.*"], ["torch>=2.1,<2.4,!=2.2.*"]),
        (["acme <1|>=2,<3"], ["acme>=2,<3"]),
        (["pytorch =2.1.2,<3"], ["torch==2.1.2,<3"]),
        (["acme >=1.2,1.*"], ["acme>=1.2,==1.*"]),
        (["acme=*=py*"], ["acme"]),
        (["acme[version='>=1, <2']"], ["acme>=1,<2"]),
        (["numpy>=1.20", "numpy<2", "numpy-base=1.26.4"], ["numpy>=1.20", "numpy<2"]),
        (["sel(win): pywin32"], ['pywin32 ; sys_platform == "win32"']),
        (["libsass=0.22.0", "libpng", "perlin-noise", "perl"], ["libsass==0.22.0", "perlin-noise"]),
        (["libacme=1.0=py311_0", "libacme2=1.0=h1_0", "libopencv=4.9=py311_0"], ["libacme==1.0"]),
        (["tensorflow=1.14.0=gpu_py36h1_0", "tensorflow-gpu=1.14.0=h0d_0"], ["tensorflow-gpu==1.14.0"]),
        (["tensorflow=1.14.0=mkl_py36h1_0"], ["tensorflow==1.14.0"]),
        (["tensorflow-gpu=2.4.1"], ["tensorflow==2.4.1"]),
        (["tensorflow=2.17.0=cuda120py311h1_0"], ["tensorflow[and-cuda]==2.17.0"]),
        (["onnxruntime=1.18.1=py311h1_0_cuda"], ["onnxruntime-gpu==1.18.1"]),
        (["faiss=1.7.4=py311h1_0", "faiss-gpu=1.7.4=h1_0"], ["faiss-gpu"]),
    ],
)
def test_a_package_is_respelled_for_pip(specs, lines):
    assert lines_of(environment(*specs)) == lines


def test_a_version_that_pip_cannot_spell_does_not_admit_any():
    with pytest.raises(InputError, match="no such version as `=9d` of acme"):
        lines_of(environment("jpeg=9d", "acme=9d"))


@pytest.mark.parametrize(
    "text",
    [
        environment("team::acme=1.0"),
        environment("team::pytorch"),
        environment("acme[channel=team]"),
        environment("acme", channels=["conda-forge", "team"]),
        environment("acme", channels=["https://conda.test/t/hunter2/team"]),
        "acme  1.0  py_0  team\n",
        "@EXPLICIT\nhttps://me:hunter2@conda.test/team/noarch/acme-1.0-py_0.conda\n",
        '[{"name": "acme", "version": "1.0", "build_string": "py_0", "base_url": "https://conda.test/team"}]',
    ],
)
def test_pypi_does_not_stand_in_for_a_private_channel(text):
    with pytest.raises(InputError, match=r"(acme|pytorch) from the channel \S*team") as error:
        lines_of(text)
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    "text",
    [
        environment("acme", channels=["defaults", "nvidia/label/cuda-11.8.0", "nodefaults"]),
        environment("acme", channels=["https://mirror.test/anaconda/pkgs/main/"]),
        environment("conda-forge::acme", "ffmpeg", channels=["team"]),
        environment("team::acme", "pip: [acme]"),
    ],
)
def test_a_package_that_is_public_or_pips_is_taken(text):
    assert lines_of(text) == ["acme"]


def test_a_tasks_private_packages_are_left_to_its_workers_conda():
    document = with_conda_list(read_document("six"), "team::acme 1.0\npytorch 2.5.1\n")
    assert [line.code for line in document.flattened()] == ["torch==2.5.1", "six"]


@pytest.mark.parametrize(
    ("spec", "release"),
    [("python=3.9", "3.9"), ("python=3.10.4=h1_0", "3.10"), ("python 3.9.*", "3.9"), ("python>=3.9", "")],
)
def test_the_python_package_tells_the_records_python(spec, release):
    assert read_record(f"dependencies:\n  - {spec}", "record", None).recorded_python.release == release


def test_a_program_gets_no_namesake_even_without_a_version():
    document = read_record("dependencies:\n  - blast\n  - tesseract\n  - parallel\n  - tqdm", "record", None)
    assert [line.name for line in document.flattened()] == ["tqdm"]


@pytest.mark.parametrize("read", [with_conda_list, with_condas_pins])
@pytest.mark.parametrize(
    ("conda", "is_condas"),
    [
        *((spec, True) for spec in ("foo==1.2.3", "Foo ~= 1.2.3", "foo=1.2.3=py_0", "foo 1.2.3.0")),
        *((spec, False) for spec in ("foo==1.2.4", "foo>=1.2.3", "foo=1.2", "foo", "team::foo==1.2.3")),
    ],
)
def test_a_pin_that_the_conda_list_repeats_is_condas(read, conda, is_condas):
    (line,) = read(read_document("foo == 1.2.3"), conda).flattened()
    assert line.provenance is (Provenance.CONDA_PYTHON if is_condas else Provenance.PIP)
