"""Lines that cannot install are mended, and pins follow a torch that has moved."""

import pytest
from packaging.version import Version

from agent_torch import NoBuildError
from agent_torch.model.wheel import Installed
from agent_torch.plan import pipeline
from agent_torch.record.formats import read_document
from tests.requirements.helpers import CATALOG, HASH, OFFLINE, code, installs, rewrite, warned, worker

CONDA = "file:///home/conda/feedstock_root/build_artifacts/six_1620240208055/work"


@pytest.mark.parametrize(
    ("lines", "on", "result"),
    [
        (["packaging==26.0", "Packaging==24.2"], "cpu", ["packaging==26.0"]),
        (["google google_api_core", "vs2015_runtime~=14.16.27012"], "windows", ["google_api_core"]),
        (["==", "six=="], "cpu", ["six"]),
        (["pywin32==308", "pyobjc-core==10.1", "uvloop"], "cpu", ["uvloop"]),
        (["pywin32==308", "uvloop"], "windows", ["pywin32==308"]),
        (["conda==24.4.0", "libmambapy==1.5.8", "mkl_fft==1.3.1", "mamba==1.5.8"], "cpu", []),
        (["python-apt==2.4.0+ubuntu3", "PyGObject==3.42.1", "distro-info===1.1build1"], "cpu", []),
        (
            [f"six[a] @ {CONDA}", "idna @ file:///C:/b/abs_aad84bnnw5/croot/idna_1714398896795/work"],
            "cpu",
            ["six[a]", "idna"],
        ),
        (["conda-package-handling @ file:///croot/x_1/work"], "cpu", []),
        (
            [f"six @ file:///croot/six_1/work/six-1.16.0%2Blocal-py3-none-any.whl {HASH}"],
            "cpu",
            [f"six==1.16.0 {HASH}"],
        ),
        (["six==1.16.0+computecanada", "six==1.16.0"], "cpu", ["six==1.16.0", "six==1.16.0"]),
        (["nvidia-cuda-nvcc-cu12==12.6.77"], "mac", []),
    ],
)
def test_a_line_that_cannot_install_is_mended_with_a_warning_and_a_comment(lines, on, result):
    plan = rewrite(lines, on)
    assert code(plan.text) == result
    assert {finding.code.value for finding in plan.findings} == {"line-mended"}
    assert plan.text.count("# agent-torch: ") == len(plan.changes) > 0
    assert rewrite(plan.text, on).text == plan.text
    assert code(rewrite(lines, on, mend=False).text) == lines


@pytest.mark.parametrize(
    "lines",
    [
        ["six==1.16", "six==1.16.0", "six>=1"],
        ["six==1.15.0; python_version < '3'", "six==1.16.0"],
        ["acme==1.2.0+acme3"],
        ["mine @ file:///home/me/projects/mine", "./wheels/mine-1.0-py3-none-any.whl"],
        ["appnope==0.1.4", "pyreadline3==3.5.4", "conda-pack", "mamba==0.11.3", "mkl-service==2.4.1"],
        ["PyGObject==3.42.1", "dbus-python==1.3.2"],
    ],
)
def test_what_could_have_installed_is_not_touched(lines):
    plan = rewrite(lines)
    assert (plan.text.splitlines(), plan.warnings) == (lines, ())


def test_a_wheel_that_is_here_stays(tmp_path):
    (tmp_path / "six-1.0-py3-none-any.whl").touch()
    assert rewrite(f"six @ {tmp_path.as_uri()}/six-1.0-py3-none-any.whl").changes == []


@pytest.mark.parametrize(
    "path",
    [
        "tmp/build/80754af9/six_1644875935023/work",
        "opt/conda/conda-bld/six_1644875935023/work",
        "home/builder/ci_310/six_1640795023734/work",
        "private/var/folders/k1/30mswbxs7r1g/T/abs_9etxpmoe8u/croot/six_1746540522024/work",
        "C:/ci_311/six_1676424039873/work",
        "D:/bld/bld/rattler-build_six_1753199211/work",
        "Users/runner/miniforge3/conda-bld/six_1620240208055/work",
        "AppleInternal/Library/BuildRoots/0/Sources/python3/six-1.15.0-py2.py3-none-any.whl",
    ],
)
def test_a_public_builders_path_is_mended(path):
    assert code(rewrite(f"six @ file:///{path}").text) in (["six"], ["six==1.15.0"])


OWN_WHEEL = "file:///gone/dist/acme-1.0-py3-none-any.whl"


@pytest.mark.parametrize(
    "url",
    [
        OWN_WHEEL,
        f"{OWN_WHEEL}#sha256={'0' * 64}",
        "file:///home/me/miniconda3/conda-bld/acme_1700000000000/work",
        "file:///home/me/croot/acme",
    ],
)
def test_a_path_that_may_be_private_does_not_become_a_name_in_a_text(url):
    plan = rewrite(f"acme @ {url}")
    assert code(plan.text) == [f"acme @ {url}"]
    assert plan.notes == ("these lines name paths that this machine lacks: acme",)


def to_install(text, **installed):
    given = {"acme": Installed(name="acme", **installed)} if installed else {}
    plan = pipeline.plan_for(read_document(text), worker("cpu"), OFFLINE, CATALOG, given=given)
    return [line.code for line in plan.lines]


def test_an_install_takes_a_gone_wheel_from_the_index_only_by_its_hash():
    assert to_install(f"acme @ {OWN_WHEEL}#sha256={'0' * 64}") == [f"acme==1.0 {HASH}"]
    assert to_install(f"acme @ {OWN_WHEEL}") == [f"acme @ {OWN_WHEEL}"]


@pytest.mark.parametrize(
    ("installed", "is_met"),
    [
        ({"version": Version("1.0"), "url": OWN_WHEEL}, True),
        ({"version": Version("1.0"), "inherited": True}, True),
        ({"version": Version("2.0"), "inherited": True}, False),
        ({"version": Version("1.0")}, False),
    ],
)
def test_a_gone_path_is_met_by_the_images_own_package(installed, is_met):
    assert to_install(f"acme @ {OWN_WHEEL}", **installed) == ([] if is_met else [f"acme @ {OWN_WHEEL}"])


def test_different_pins_in_two_files_are_refused_with_both_places(tmp_path):
    (tmp_path / "base.txt").write_text("lib==1.0\nlib==3.0\n")
    with pytest.raises(NoBuildError, match=r"lib==2.0 \(requirements:2\).*lib==1.0 \(.*base.txt:1\)"):
        rewrite(["-r base.txt", "lib==2.0"], base=tmp_path)
    assert code(rewrite(["-r base.txt", "lib==1"], base=tmp_path).text) == ["lib==1.0", "lib==1"]


def test_two_pins_of_torch_stay_a_refusal():
    with pytest.raises(NoBuildError, match="no torch satisfies"):
        rewrite(["torch==2.5.1", "torch==2.6.0"])


def test_a_mended_line_is_rewritten_like_any_other():
    plan = rewrite(["torch==2.1.0", f"numpy @ {CONDA}"])
    assert installs(plan)["numpy"] == "numpy<2"


RECORD = ["torch==2.6.0", "sympy==1.13.1", "typing_extensions==4.9.0", "networkx==3.1"]


def test_nearest_moves_torchs_own_dependencies():
    plan = rewrite(RECORD, "rtx5090", nearest=True)
    assert code(plan.text)[1:] == ["sympy==1.13.3", "typing-extensions==4.10.0", "networkx==3.1"]
    assert warned(plan, "sympy==1.13.1 does not go with torch 2.7.0")


def test_the_hint_names_those_pins_too():
    with pytest.raises(NoBuildError) as refusal:
        rewrite(RECORD, "rtx5090")
    assert "torch==2.7.0 sympy==1.13.3 typing-extensions==4.10.0 (cu128)" in refusal.value.hints[0]


def test_a_moved_pin_takes_its_own_dependencies_along():
    plan = rewrite(["torch==2.0.1", "sympy==1.11", "mpmath==1.0.0"], worker("rtx5090"), nearest=True)
    assert installs(plan)["mpmath"] == "mpmath==1.1.0"


def test_the_pins_beside_a_torch_that_stays_are_the_records_business():
    assert installs(rewrite(RECORD, "h100"))["typing-extensions"] == "typing_extensions==4.9.0"
