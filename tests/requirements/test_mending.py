"""Lines that cannot install are mended, and pins follow a torch that has moved."""

import pytest

from agent_torch import NoBuildError
from tests.requirements.helpers import HASH, code, installs, rewrite, warned, worker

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
            [f"six @ file:///wheels/six-1.16.0%2Blocal-py3-none-any.whl {HASH}"],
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
