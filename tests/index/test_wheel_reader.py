"""A build that the facts lack is read from its wheel, by range requests or from an installed tree."""

import io
import json
import zipfile
from pathlib import Path

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

import agent_torch
from agent_torch.cli.main import main
from agent_torch.environment.distributions import kernels_of, read_distribution
from agent_torch.index import wheel_reader
from agent_torch.index.catalog import Catalog
from agent_torch.model.contents import Kernels, kernels_in
from agent_torch.model.settings import Settings
from agent_torch.model.versions import backend_named
from agent_torch.model.wheel import wheel_at
from agent_torch.net.outcomes import FetchError
from agent_torch.plan.pipeline import plan_for
from agent_torch.record.formats import read_document
from agent_torch.worker.description import load_worker
from tests.support import tools
from tests.support.builds import TAG, add_build, self_description
from tests.support.index import Index
from tests.support.wheels import build_wheel

CUDA, ROCM = backend_named("cu132"), backend_named("rocm7.2")
NAME = f"torch-2.40.0+cu132-{TAG}.whl"
WHEEL = build_wheel(NAME, ["sympy"], self_description("2.40.0", "cu132", "sm_80 sm_90 compute_90", 1000))


@pytest.fixture(autouse=True)
def with_ranges(index):
    index.has_ranges = True


def resolve(index, worker="h100", text="torch==2.40.0", **settings):
    return agent_torch.resolve(text, worker=worker, index_url=index.url, **settings)


def read_bytes(data):
    def open_range(span):
        first, last = span.split("-")
        start = int(first) if first else max(0, len(data) - int(last))
        return start, len(data), (data[at : at + 4096] for at in range(start, len(data), 4096))

    return wheel_reader.read_ranges(open_range)


@pytest.mark.parametrize(
    ("string", "backend", "kernels"),
    [
        (b"xsm_75 sm_100 sm_120 compute_120\0", CUDA, Kernels(("7.5", "10.0", "12.0"), ("12.0",))),
        (b"sm_90a\0", CUDA, Kernels(("9.0a",))),
        (b"compute_86\0", CUDA, Kernels((), ("8.6",))),
        (b"sm_80\0...sm_86\0", CUDA, None),
        (b"sm_80\0...sm_70 sm_86\0", CUDA, Kernels(("7.0", "8.6"))),
        (b"needs sm_80 sm_90 or later\0", CUDA, None),
        (b"gfx90a:xnack- gfx90a:xnack+;gfx1100\0", ROCM, Kernels(("gfx90a", "gfx1100"))),
        (b"gfx90a\0", ROCM, Kernels(("gfx90a",))),
        (b"gfx90a\0...gfx942\0", ROCM, None),
        (b"sm_80 sm_90\0", backend_named("cpu"), None),
    ],
)
@given(size=st.integers(1, 40))
def test_the_list_is_found_wherever_the_chunks_end(string, backend, kernels, size):
    data = bytes(17) + string + bytes(5)
    assert kernels_in((data[at : at + size] for at in range(0, len(data), size)), backend) == kernels


def test_an_unknown_build_is_read_once_and_then_known(index):
    add_build(index, "2.40.0+cu132", "sm_80 sm_90")
    assert resolve(index).warnings == ()
    assert 1 <= len(index.ranges) <= 5 and not index.downloads
    index.ranges.clear()
    with Index() as mirror:
        mirror.files = index.files
        with pytest.raises(
            agent_torch.NoBuildError, match=r"no kernels for compute capability 12\.0, only for 8\.0 and"
        ):
            resolve(mirror, "rtx5090")
        assert not (index.ranges or mirror.downloads)


def test_what_is_read_decides_between_builds(index):
    add_build(index, "2.40.0+cu130", "sm_90 sm_120")
    add_build(index, "2.40.0+cu132", "sm_90")
    add_build(index, "2.40.0+rocm7.1", "gfx942 gfx1100")
    add_build(index, "2.40.0+rocm7.2", "gfx950 gfx1100")
    assert [str(resolve(index, worker).choice.backend) for worker in ("rtx5090", "mi300x")] == [
        "cu130",
        "rocm7.1",
    ]


def test_a_known_build_costs_no_request(index):
    add_build(index, "2.9.1+cu128", "sm_50")
    assert resolve(index, text="torch==2.9.1").warnings == ()
    assert not (index.ranges or index.downloads)


def test_a_server_without_ranges_leaves_an_assumption_and_is_not_asked_again(index):
    index.has_ranges = False
    add_build(index, "2.40.0+cu132", "sm_80 sm_90")
    for _ in range(2):
        (warning,) = resolve(index).warnings
        assert "assuming those of" in warning and "cannot be read (the server sends no ranges)" in warning
    assert len(index.downloads) == 1


def test_a_self_built_wheel_is_passed_over_where_it_has_no_kernels(index, tmp_path):
    add_build(index, "2.9.1+cu128", "")
    name = "torch-2.9.1-cp311-cp311-linux_x86_64.whl"
    (tmp_path / name).write_bytes(build_wheel(name, files=self_description("2.9.1", "cu128", "sm_80")))
    backends = [
        resolve(index, worker, "torch==2.9.1", find_links=tmp_path).choice.backend
        for worker in ("a100", "h100", "cpu")
    ]
    assert backends == [None, backend_named("cu128"), None]
    (warning,) = resolve(index, "h100", str(tmp_path / name)).warnings
    assert "stays, as it is your own, but no kernels for compute capability 9.0" in warning


def own_wheel(folder, version, backend, targets):
    name = f"torch-{version}-{TAG}.whl"
    (folder / name).write_bytes(build_wheel(name, files=self_description(version, backend, targets)))
    return str(folder / name)


def amd(target):
    return attrs.evolve(load_worker("mi300x"), devices=(target,))


class TestAWheelOfYourOwn:
    def test_is_read_though_it_has_a_published_name(self, index, tmp_path):
        path = own_wheel(tmp_path, "2.8.0+cu128", "cu128", "sm_60 sm_61")
        add_build(index, "2.8.0+cu126", "")
        assert "no kernels for compute capability 9.0" in resolve(index, text=path).warnings[0]
        assert str(resolve(index, text="torch==2.8.0", find_links=tmp_path).choice.backend) == "cu126"

    def test_may_have_more_kernels_than_the_published_one(self, index, tmp_path):
        path = own_wheel(tmp_path, "2.8.0+rocm6.4", "rocm6.4", "gfx1031")
        index.add(f"/whl/cpu/torch-2.8.0+cpu-{TAG}.whl")
        assert "kernels" not in str(resolve(index, amd("gfx1031"), path).warnings)
        assert resolve(index, amd("gfx1031"), "torch==2.8.0", find_links=tmp_path).warnings == ()
        assert "no kernels for gfx942" in resolve(index, "mi300x", path).warnings[0]

    def test_may_have_libraries_that_rocm_has_given_up(self, index, tmp_path):
        own_wheel(tmp_path, "2.9.0+mine", "rocm6.4", "gfx906")
        add_build(index, "2.9.0+rocm6.3", "")
        result = resolve(index, amd("gfx906"), "torch==2.9.0", find_links=tmp_path)
        assert str(result.candidates[0].version) == "2.9.0+mine" and "only up to ROCm" in result.warnings[0]

    @pytest.mark.parametrize(("backend", "worker"), [("cpu", "cpu"), ("rocm7.2", "mi300x")])
    def test_warns_of_a_torchcodec_that_cannot_load(self, index, tmp_path, backend, worker):
        path = own_wheel(tmp_path, "2.13.0+mine", backend, "gfx90a gfx942")
        add_build(index, "2.13.0+cpu", "")
        (warning,) = resolve(index, worker, f"{path}\ntorchcodec==0.16.0").warnings
        assert "loads only beside a CUDA 13 build of torch" in warning

    def test_takes_pypis_torchcodec_if_it_has_its_cuda(self, index, tmp_path):
        own_wheel(tmp_path, "2.13.0+mine", "cu130", "sm_80 sm_90")
        add_build(index, "2.13.0+cpu", "")
        index.add(f"/whl/cpu/torchcodec-0.16.0+cpu-{TAG}.whl")
        candidates = resolve(
            index, "h100", "torch==2.13.0\ntorchcodec==0.16.0", find_links=tmp_path
        ).candidates
        assert [str(candidate.version) for candidate in candidates] == ["2.13.0+mine", "0.16.0"]


def test_one_choice_reads_only_a_few_wheels(index):
    for minor in range(30, 40):
        add_build(index, f"2.{minor}.0+cu132", "sm_80 sm_86")
    assert "reads no more than 6 wheels" in resolve(index, text="torch").warnings[0]


def test_an_images_torch_is_kept_only_where_it_has_kernels(index, tmp_path):
    add_build(index, "2.9.1+cu128", "")
    name = f"torch-2.9.1a0+nv25-{TAG}.whl"
    files = self_description("2.9.1a0+nv25", "cu130", "sm_80 sm_86")
    zipfile.ZipFile(io.BytesIO(build_wheel(name, files=files))).extractall(tmp_path)
    torch = read_distribution(next(tmp_path.glob("*.dist-info")), inherited=True).installed
    settings = Settings(index_url=(index.url,), cache_dir=str(tmp_path))
    plans = [
        plan_for(
            read_document("torch==2.9.1"),
            load_worker(worker),
            settings,
            Catalog(settings),
            keep={"torch": torch},
        )
        for worker in ("a100", "h100")
    ]
    assert [plan.choice.torch.source for plan in plans] == ["installed", "wheel"]


class TestOneCommandRefreshesTheFacts:
    @pytest.fixture
    def table(self, index, tmp_path, monkeypatch):
        monkeypatch.setenv("AGENT_TORCH_STORAGE_URL", index.storage_url)
        add_build(index, "2.40.0+cu132", "sm_80 sm_90")
        add_build(index, "2.40.0+rocm7.2", "gfx942 gfx950", ["triton-rocm==4.0.0"])
        index.add(f"/whl/cu132/torchvision-0.55.0+cu132-{TAG}.whl", ["torch==2.40.0"])
        index.add(f"/whl/triton_rocm-4.0.0-{TAG}.whl")
        assert main(["table", "build", "-o", str(tmp_path / "wheels.txt"), "--index-url", index.url]) == 0
        return tmp_path / "wheels.txt"

    def test_a_release_that_we_never_heard_of_is_known_offline(self, index, table):
        options = {"table": table, "offline": True, "strict": True}
        candidates = (
            resolve(index, "h100", "torch\ntorchvision", **options).candidates
            + resolve(index, "mi300x", **options).candidates
        )
        assert [candidate.version.public for candidate in candidates] == [
            "2.40.0",
            "0.55.0",
            "2.40.0",
            "4.0.0",
        ]
        with pytest.raises(agent_torch.NoBuildError, match="no kernels for compute capability 12"):
            resolve(index, "rtx5090", **options)

    def test_a_second_run_reads_no_wheel_and_changes_nothing(self, index, table):
        facts = table.with_suffix(".facts.json").read_text()
        index.ranges.clear()
        assert main(["table", "build", "-o", str(table), "--index-url", index.url]) == 0
        assert table.with_suffix(".facts.json").read_text() == facts and not index.ranges

    def test_a_mirror_vouches_for_no_release(self, index, table):
        assert json.loads(table.with_suffix(".facts.json").read_text())["complete_through"] == "0"
        with pytest.raises(agent_torch.NoBuildError, match="the static table lacks its wheel"):
            resolve(index, "mi300x", "torch==2.8.0", table=table, offline=True)

    @pytest.mark.parametrize(
        ("text", "words"),
        [
            ("[", "does not hold a table's facts"),
            ('{"format": 2}', "newer than this program"),
            (
                '{"format": 1, "builds": {"a": {"kernels": {"code": ["x"], "ptx": []}}}}',
                "does not hold",
            ),
        ],
    )
    def test_damaged_facts_are_named(self, index, table, text, words):
        table.with_suffix(".facts.json").write_text(text)
        with pytest.raises(agent_torch.InputError, match=words):
            resolve(index, table=table)


class TestLimits:
    def test_a_library_without_an_end_is_inflated_only_so_far(self, monkeypatch):
        monkeypatch.setattr(wheel_reader, "MAX_INFLATED_BYTES", 1 << 20)
        archive = io.BytesIO()
        with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as wheel:
            wheel.writestr("torch/version.py", "cuda = '13.2'")
            wheel.writestr("torch/lib/libtorch_python.so", bytes(2 << 20) + b"sm_80 sm_90\0")
        assert read_bytes(archive.getvalue())[:2] == (CUDA, None)

    def test_no_more_is_fetched_than_the_limit(self, monkeypatch):
        monkeypatch.setattr(wheel_reader, "MAX_READ_BYTES", 200_000)
        with pytest.raises(FetchError, match="it takes more than"):
            read_bytes(build_wheel(NAME, files=self_description("2.40.0", "cu132", "sm_80 sm_90", 1 << 20)))

    @given(st.lists(st.tuples(st.integers(0, len(WHEEL) - 1), st.binary(max_size=4)), max_size=4))
    def test_damage_gives_contents_or_a_reason(self, changes):
        data = bytearray(WHEEL)
        for position, junk in changes:
            data[position : position + 2] = junk
        try:
            contents = read_bytes(bytes(data))
        except FetchError as error:
            assert error.failure.reason and changes
        else:
            assert contents.kernels in (None, Kernels(("8.0", "9.0"), ("9.0",)))


@pytest.mark.slow
def test_a_real_cuda_wheel(index, tmp_path):
    (path,) = tools.downloaded_wheels("torch==2.9.1", python=tools.find_python("3.11")).glob("*.whl")
    if "x86_64" not in path.name:
        pytest.skip("PyPI's build for this machine has no CUDA")
    index.files[f"/whl/{path.name}"] = path.read_bytes()
    wheel = attrs.evolve(wheel_at(f"{index.url}/{path.name}"), sha256="0" * 64)
    settings = Settings(index_url=(index.url,), cache_dir=str(tmp_path), timeout=60)
    contents = Catalog(settings).contents(wheel)
    assert contents[:2] == (
        backend_named("cu128"),
        Kernels(("7.0", "7.5", "8.0", "8.6", "9.0", "10.0", "12.0")),
    )
    assert "filelock" in contents.requires and len(index.ranges) <= 5

    with zipfile.ZipFile(path) as archive:
        names = ["torch/version.py", "torch/lib/libtorch_python.so", "torch-2.9.1.dist-info/METADATA"]
        archive.extractall(tmp_path, names)
    assert (
        kernels_of(read_distribution(Path(tmp_path, "torch-2.9.1.dist-info")).installed) == contents.kernels
    )
