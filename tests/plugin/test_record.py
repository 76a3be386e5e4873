import pytest
from packaging.version import Version

from agent_torch.environment.uv import default_index
from agent_torch.model.settings import Settings
from agent_torch.model.wheel import Installed
from agent_torch.plugin.install_record import portable, sources, with_logins
from agent_torch.record.formats import read_document

MIRROR = "https://mirror.test/whl"
WHEEL = "torch-2.4.0%2Bcu124-cp311-cp311-linux_x86_64.whl"


def package(name, version, *requires, url=""):
    return Installed(name=name, version=Version(version), requires=requires, url=url)


def record(asked, *packages):
    freeze = [
        f"{each.name} @ {each.url}" if each.url else f"{each.name}=={each.version}" for each in packages
    ]
    installed = {each.name: each for each in packages}
    return portable(freeze, read_document(asked).flattened(), installed, Settings(index_url=(MIRROR,)))


@pytest.mark.parametrize(
    ("asked", "recorded"),
    [
        ("torch", "torch==2.4.0"),
        ("", "torch==2.4.0"),
        ("torch==2.4.0+cpu", "torch==2.4.0"),
        ("torch==2.4.0+CU124", "torch==2.4.0+cu124"),
        (f"torch @ {MIRROR}/cu124/{WHEEL}", "torch==2.4.0+cu124"),
        (f"https://download.pytorch.org/whl/cu124/{WHEEL}", "torch==2.4.0+cu124"),
    ],
)
def test_a_suffix_is_recorded_only_if_the_task_asked_for_it_and_our_url_never(asked, recorded):
    assert record(asked, package("torch", "2.4.0+cu124", url=f"{MIRROR}/cu124/{WHEEL}")) == [recorded]


@pytest.mark.parametrize(
    ("asked", "recorded"),
    [
        (f"./wheels/{WHEEL}", f"./wheels/{WHEEL}"),
        (f"torch @ https://me:pw@own.test/{WHEEL} --hash=sha256:00", f"torch @ https://own.test/{WHEEL}"),
        (f"torch @ https://${{LOGIN}}@own.test/{WHEEL}", f"torch @ https://${{LOGIN}}@own.test/{WHEEL}"),
    ],
)
def test_the_tasks_own_wheel_is_recorded_as_given_without_a_password(asked, recorded):
    assert record(asked, package("torch", "2.4.0+cu124", url=f"file:///build/{WHEEL}")) == [recorded]


@pytest.mark.parametrize(
    ("version", "recorded"),
    [("2.1.0a0+32f93b1", "2.1.0a0+32f93b1"), ("2.6.0.dev20241112+cu121", "2.6.0.dev20241112")],
)
def test_snapshots_and_nightlies_keep_what_identifies_them(version, recorded):
    assert record("torch", package("torch", version, url="file:///opt/x.whl")) == [f"torch=={recorded}"]


@pytest.mark.parametrize("asked", ["torch\ntriton", "torch @ {0}\ntriton @ {0}\nnumpy @ {0}"])
def test_a_conda_images_torch_becomes_a_pin_and_its_other_lines_stay(asked):
    work = "file:///no/such/conda-bld/project_1735/work"
    image = [package(name, "2.4.0", url=work) for name in ("torch", "triton", "numpy")]
    assert record(asked.format(work), *image) == ["torch==2.4.0", f"triton @ {work}", f"numpy @ {work}"]


def test_a_checkout_stays():
    torch = package("torch", "2.5.0a0+git1234", url="git+https://git.test/pytorch@1234")
    assert record("", torch) == ["torch @ git+https://git.test/pytorch@1234"]


def test_runtimes_go_with_whatever_only_they_need():
    packages = [
        package("torch", "2.8.0+rocm6.4", "filelock", "pytorch-triton-rocm==3.4.0"),
        package("pytorch-triton-rocm", "3.4.0", "filelock", 'pandas; extra == "tutorials"'),
        package("torch-xla", "2.8.0", "absl-py", "PyYAML", "torch"),
        *(package(name, "1") for name in ("libtpu", "filelock", "absl-py", "pyyaml", "pandas")),
        package("clearml-agent-torch", "1"),
    ]
    assert record("torch\npyyaml", *packages) == ["torch==2.8.0", "filelock==1", "pyyaml==1", "pandas==1"]


def test_a_runtime_that_the_task_or_another_package_wants_stays():
    packages = [
        package(
            "torch", "2.8.0+cu128", "nvidia-nccl-cu12", "nvidia-cublas-cu12", "nvidia-cudnn-cu12", "triton"
        ),
        package("jax", "1", 'libtpu; extra == "tpu"'),
        package("xgboost", "1", "nvidia-nccl-cu12"),
        *(package(name, "1") for name in ("libtpu", "nvidia-nccl-cu12", "triton")),
        package("nvidia-cublas-cu12", "12.8"),
        package("nvidia-cudnn-cu12", "9.1"),
    ]
    asked = "torch\njax[tpu]\nxgboost\nnvidia-cublas-cu12==12.1\nnvidia-cudnn-cu12==9.1"
    kept = ["jax==1", "xgboost==1", "libtpu==1", "nvidia-nccl-cu12==1", "nvidia-cudnn-cu12==9.1"]
    assert record(asked, *packages) == ["torch==2.8.0", *kept]


def test_a_listed_torch_xla_stays_without_this_workers_libtpu():
    xla = package("torch-xla", "2.8.1", 'libtpu; extra == "tpu"', url="https://bucket.test/torch_xla.whl")
    assert record("torch_xla==2.8.0", xla, package("libtpu", "1")) == ["torch-xla==2.8.1"]


def test_other_lines_keep_their_text_and_order():
    freeze = ["# Conda Packages", "", "-e ./here", "B @ https://b.test/b.whl#sha256=0", "a==1+local"]
    installed = {"a": package("a", "1+local"), "b": package("b", "1")}
    assert portable(freeze, [], installed, Settings()) == freeze


def test_a_listed_setuptools_is_recorded_though_no_freeze_shows_it():
    assert record("setuptools<60\nsix", package("six", "1")) == ["setuptools<60", "six==1"]
    assert record("setuptools<60", package("setuptools", "59")) == ["setuptools==59"]


@pytest.mark.parametrize(
    ("asked", "recorded"),
    [
        ("ops @ git+https://me:pw@git.test/other@v1", "ops @ git+https://git.test/other@v1"),
        ("-e git+https://git.test/other#egg=ops", "-e git+https://git.test/other#egg=ops"),
        ("git+ssh://git@git.test/team/Ops.git", "git+ssh://git@git.test/team/Ops.git"),
        ("git+https://git.test/other", "ops==1"),
        ("ops @ git+https://git.test/ops ; os_name == 'nt'\nops ; os_name != 'nt'", "ops==1"),
    ],
)
def test_a_checkout_that_pip_froze_as_a_pin_gets_its_url_back(asked, recorded):
    assert record(asked, package("ops", "1")) == [recorded]


@pytest.mark.parametrize(
    ("asked", "recorded"),
    [
        ("-i https://me:pw@own.test/simple", ["--index-url https://own.test/simple"]),
        ("--extra-index-url https://${LOGIN}@own.test/a", ["--extra-index-url https://${LOGIN}@own.test/a"]),
        ("--no-index -f wheels --pre", ["--no-index", "--find-links deps/wheels"]),
        (f"-i {MIRROR}/cu124\n--extra-index-url https://download.pytorch.org/whl/cpu", []),
        (f"-i {default_index()}", []),
    ],
)
def test_the_tasks_own_sources_are_recorded_without_secrets(tmp_path, asked, recorded):
    (tmp_path / "deps" / "wheels").mkdir(parents=True)
    lines = read_document(asked, folder=tmp_path / "deps").flattened()
    assert sources(lines, Settings(index_url=(MIRROR,)), tmp_path) == recorded


def test_beside_its_own_main_index_a_task_records_nothing_that_an_earlier_one_has_left():
    packages = [package("acme", "1", "six"), package("six", "1"), package("leftover", "1")]
    assert record("-i https://own.test/simple\nacme", *packages) == ["acme==1", "six==1"]
    assert record("acme", *packages) == ["acme==1", "six==1", "leftover==1"]


def test_a_clone_gets_its_first_lists_login_for_the_very_same_address():
    first = read_document("-i https://me:pw@own.test/simple\nacme").flattened()
    others = "--find-links https://own.test/wheels\nacme==1\n"
    text = with_logins(f"--index-url https://own.test/simple\n{others}", first)
    assert text == f"--index-url https://me:pw@own.test/simple\n{others}"
