import contextlib
import functools
import hashlib
import json
import subprocess
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote, urljoin

import pytest

from agent_torch.fleet import mirror_folder
from agent_torch.index.pages import parse_page
from agent_torch.model.files import local_path
from tests.downloads.server import Files
from tests.fleet.conftest import OLD_DRIVER
from tests.support.releases import FLEET_TAG
from tests.support.tools import installer_environ
from tests.support.wheels import wheel_metadata

FLEET = "workers { build: cpu, gpu-1: l4, gpu-2: l4, amd: mi300x }"
RECORDED = "numpy==2.1.0\ntorch==2.9.1\ntorchvision==0.24.1\n"
COMMAND = ("mirror", "requirements.txt", "--fleet", "fleet.conf", "--dest", "the mirror")
NEEDED = sorted(
    [
        f"whl/pytorch_triton_rocm-3.5.1-{FLEET_TAG}.whl",
        *(
            f"whl/{backend}/{release}+{backend}-{FLEET_TAG}.whl"
            for backend in ("cpu", "cu128", "rocm6.4")
            for release in ("torch-2.9.1", "torchvision-0.24.1")
        ),
    ]
)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "the mirror"


@pytest.fixture
def mirror(cli):
    def run(*options, fleet=FLEET, requirements=RECORDED):
        return cli(*COMMAND, *options, fleet=fleet, requirements=requirements)

    return run


@pytest.fixture
def replay(cli, origin, root, monkeypatch):
    """Check that workers with only the mirror get the origin's builds and warnings. Returns the paths."""

    def run(address=None):
        def packages():
            result = cli("matrix", "requirements.txt", "--fleet", "fleet.conf", "--json")
            assert result.status == 0, result.out
            rows = result.json["workers"].values()
            return [package for row in rows for package in row["packages"]], [row["warnings"] for row in rows]

        (predicted, warnings), address = packages(), address or root.as_uri()
        origin.requests.clear()
        with monkeypatch.context() as changed:
            changed.setenv("AGENT_TORCH_INDEX_URL", f"{address}/whl")
            changed.setenv("AGENT_TORCH_STORAGE_URL", f"{address}/storage")
            got, new_warnings = packages()
        assert origin.requests == [] and new_warnings == warnings
        assert len(got) == len(predicted)
        for before, after in zip(predicted, got):
            assert before["name"] == after["name"]
            assert before["version"] in (None, after["version"]) and before["sha256"] in (
                None,
                after["sha256"],
            )
            assert not before["url"] or before["url"].split("/")[-2:] == after["url"].split("/")[-2:]
        return {unquote(package["url"][len(address) + 1 :]) for package in got if package["url"]}

    return run


@contextlib.contextmanager
def web_server(folder):
    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def wheels_in(root):
    return sorted(path.relative_to(root).as_posix() for path in root.rglob("*.whl"))


def listed_in(root):
    """The wheels that the pages name. Each must be there, whole, and with its metadata."""
    listed = set()
    for page in root.rglob("index.html"):
        for releases in parse_page(page.read_bytes(), page.as_uri()).projects.values():
            for url, sha256, _ in (row.split(" ") for rows in releases.values() for row in rows.split("\n")):
                wheel = local_path(urljoin(page.as_uri(), url))
                assert hashlib.sha256(wheel.read_bytes()).hexdigest() == sha256
                assert Path(f"{wheel}.metadata").read_bytes().startswith(b"Metadata-Version")
                listed.add(wheel.relative_to(root).as_posix())
    return sorted(listed)


def snapshot(root):
    return {path: (path.stat().st_mtime_ns, path.stat().st_ino) for path in root.rglob("*") if path.is_file()}


def test_it_downloads_exactly_what_the_fleet_needs(mirror, origin, root):
    result = mirror()
    assert result.status == 0, result.err
    assert wheels_in(root) == listed_in(root) == NEEDED == sorted(path[1:] for path in origin.downloads)
    manifest = json.loads((root / "mirror.json").read_text())
    assert manifest["format"] == 1 and [row["path"] for row in manifest["wheels"]] == NEEDED
    assert "what these wheels require: filelock\n" in result.out


def test_a_folder_and_any_web_server_give_the_predicted_builds(mirror, replay, root):
    mirror()
    assert replay() == set(NEEDED)
    with web_server(root.parent) as server:
        assert replay(f"{server}/{quote(root.name)}") == set(NEEDED)


def test_plain_pip_can_use_a_back_ends_folder(mirror, origin, root, tmp_path):
    mirror()
    origin.add("/simple/filelock-3.0-py3-none-any.whl")
    target = ["--python-version=3.11", "--platform=manylinux_2_28_x86_64", "--only-binary=:all:"]
    index = f"--extra-index-url={(root / 'whl' / 'rocm6.4').as_uri()}"
    pip = [
        sys.executable,
        "-m",
        "pip",
        "download",
        "-q",
        "-d",
        tmp_path / "got",
        *target,
        index,
        "torchvision",
    ]
    subprocess.run(pip, env=installer_environ(origin), check=True)
    releases = sorted("-".join(name.split("-")[:2]) for name in wheels_in(tmp_path / "got"))
    assert releases == [
        "filelock-3.0",
        "pytorch_triton_rocm-3.5.1",
        "torch-2.9.1+rocm6.4",
        "torchvision-0.24.1+rocm6.4",
    ]


def test_a_dry_run_gives_the_size_and_writes_nothing(mirror, origin, root):
    for path in NEEDED:
        origin.add(f"/{path}", files={"filler": bytes(1_000_000)})
    result = mirror("--dry-run")
    assert "Needed: 7 wheels, 7 MB. To download: 7 wheels, 7 MB.\n" in result.out
    assert result.status == 0 and not root.exists() and not origin.downloads
    mirror(fleet="workers: [cpu]")
    assert "Needed: 7 wheels, 7 MB. To download: 5 wheels, 5 MB.\n" in mirror("--dry-run").out
    assert "5 wheels, 0 kB without the 5 of unknown size" in mirror("--dry-run", "--offline").out


def test_a_second_run_changes_nothing_and_a_wider_one_only_adds(mirror, origin, root, replay):
    mirror()
    before = snapshot(root)
    origin.requests.clear()
    assert "Downloaded: 0 wheels" in mirror().out
    assert snapshot(root) == before and not origin.downloads

    mirror(requirements="torch==2.6.0", fleet="workers: [cpu]")
    assert origin.downloads == [f"/whl/cpu/torch-2.6.0+cpu-{FLEET_TAG}.whl"]
    assert listed_in(root) == sorted([*NEEDED, origin.downloads[0][1:]])


def test_several_files_share_one_mirror(cli, root, tmp_path):
    (tmp_path / "older.txt").write_text("torch<2.7")
    cli("mirror", "older.txt", *COMMAND[1:], fleet="workers: [cpu]", requirements="torch")
    assert listed_in(root) == [
        f"whl/cpu/torch-{version}+cpu-{FLEET_TAG}.whl" for version in ("2.6.0", "2.9.1")
    ]


def test_wheels_with_one_name_keep_their_back_ends_apart(mirror, origin, root, replay):
    name = "torch-2.5.1-cp311-cp311-linux_aarch64.whl"
    for backend in ("cpu", "cu124"):
        origin.add(f"/whl/{backend}/{name}", files={"backend": backend})
    mirror(fleet="workers: [graviton, gh200]", requirements="torch==2.5.1")
    assert replay() == {f"whl/cpu/{name}", f"whl/cu124/{name}"}


def test_a_source_without_back_end_folders_gets_them(mirror, origin, root):
    """devpi keeps each file under its hash."""
    name = f"torch-2.9.1+cpu-{FLEET_TAG}.whl"
    origin.add(f"/whl/+f/ab1/cd2/{name}")
    link = f'<a href="../+f/ab1/cd2/{quote(name)}">x</a>'.encode()
    origin.intercept = lambda handler: handler.path == "/whl/torch/" and handler.reply(200, link)
    assert mirror(fleet="workers: [cpu]", requirements="torch==2.9.1").status == 0
    assert listed_in(root) == [f"whl/cpu/{name}"]


class TestTritons:
    NIGHTLY = f"whl/nightly/rocm7.2/torch-2.13.0.dev20260501+rocm7.2-{FLEET_TAG}.whl"
    TRITON = f"whl/nightly/triton_rocm-3.7.0+git1234abcd-{FLEET_TAG}.whl"

    @pytest.fixture(autouse=True)
    def nightlies(self, origin):
        """The index offers no metadata, so only the wheel itself tells which triton it needs."""
        origin.add(f"/{self.NIGHTLY}", ["triton-rocm==3.7.0+git1234abcd"])
        del origin.files[f"/{self.NIGHTLY}.metadata"]
        origin.add(f"/{self.TRITON}")
        origin.add(f"/whl/nightly/triton_rocm-3.8.0+gitffff0000-{FLEET_TAG}.whl")

    @pytest.fixture
    def nightly_mirror(self, mirror):
        return functools.partial(mirror, fleet="workers: [mi300x]", requirements="torch==2.13.0.dev20260501")

    def test_a_find_links_line_becomes_the_very_triton_that_torch_needs(
        self, nightly_mirror, cli, root, replay
    ):
        result = nightly_mirror()
        assert result.status == 0, result.err
        plan = cli("resolve", "requirements.txt", "--worker", "mi300x", "--json").json
        assert plan["packages"][-1]["source"] == "page"
        assert wheels_in(root) == [self.NIGHTLY, self.TRITON]
        assert replay() == {self.NIGHTLY, self.TRITON}

    def test_nightlies_stay_off_the_stable_pages_once_those_have_a_torch(
        self, mirror, nightly_mirror, root, replay
    ):
        mirror()
        nightly_mirror()
        assert "dev" not in (root / "whl" / "torch" / "index.html").read_text()
        assert replay() == {self.NIGHTLY, self.TRITON}

    def test_a_dry_run_counts_the_newest_in_its_place(self, nightly_mirror):
        assert "Needed: 2 wheels" in nightly_mirror("--dry-run").out

    def test_one_that_the_origin_lacks_is_a_failure(self, nightly_mirror, origin):
        del origin.files[f"/{self.TRITON}"]
        result = nightly_mirror()
        assert result.status == 1 and "has no triton-rocm 3.7.0+git1234abcd" in result.err


def test_xla_wheels_come_from_the_buckets_and_the_rest_from_pypi(mirror, origin, root, replay):
    cuda = "pytorch-xla-releases/wheels/cuda/12.1"
    bucket = [
        f"{cuda}/torch_xla-2.5.1-{FLEET_TAG}.whl",
        f"{cuda}/torch_xla_cuda_plugin-2.5.1-py3-none-any.whl",
        f"pytorch-xla-releases/wheels/tpuvm/torch_xla-2.5.1-{FLEET_TAG}.whl",
    ]
    libtpu = "libtpu-nightly-releases/wheels/libtpu_nightly-0.1.dev20240916+nightly-py3-none-any.whl"
    for path in (*bucket, libtpu):
        origin.add(f"/storage/{path}")
    for backend in ("cpu", "cu121"):
        origin.add(f"/whl/{backend}/torch-2.5.1+{backend}-cp311-cp311-linux_x86_64.whl")
    origin.files["/storage/libtpu-releases/index.html"] = f'<a href="../{quote(libtpu)}">x</a>'.encode()
    keys = "".join(f"<Contents><Key>{path.partition('/')[2]}</Key></Contents>" for path in bucket)
    listing = f"<ListBucketResult>{keys}</ListBucketResult>".encode()
    origin.intercept = lambda handler: "?prefix=" in handler.path and handler.reply(200, listing)

    result = mirror(fleet="workers: [a100, tpu-v5e]", requirements="torch==2.5.1\ntorch_xla==2.5.1")
    assert result.status == 0, result.err
    assert "what agent-torch pins there: torch-xla==2.5.1\n" in result.out
    stored = {f"storage/{path}" for path in (*bucket[:2], libtpu)}
    assert {path for path in listed_in(root) if path.startswith("storage/")} == stored
    assert stored < replay()
    with web_server(root) as server:
        assert stored < replay(server)


def test_a_worker_that_cannot_run_is_named_and_the_others_are_served(mirror, root):
    result = mirror(fleet=f"workers {{ build: cpu, old: {OLD_DRIVER} }}")
    assert result.status == 1 and "error: requirements.txt on old: nothing" in result.err
    assert listed_in(root) == [path for path in NEEDED if "/cpu/" in path]


def test_what_is_the_users_own_is_named_and_not_copied(mirror, origin, root):
    own = origin.add(f"/elsewhere/torchvision-0.24.1-{FLEET_TAG}.whl")
    result = mirror(fleet="workers: [cpu]", requirements=f"torch==2.9.1\n{own}")
    assert (
        result.status == 0 and f"torchvision-0.24.1-{FLEET_TAG}.whl" in result.out.partition("own way to")[2]
    )
    assert len(wheels_in(root)) == 1


def test_a_line_that_would_pass_the_mirror_by_is_a_failure(mirror, origin):
    """To a worker that knows only the mirror, a link to the index behind it is the user's own wheel."""
    line = f"torch @ {origin.url}/cpu/torch-2.9.1%2Bcpu-{FLEET_TAG}.whl"
    result = mirror(fleet="workers: [cpu]", requirements=line)
    assert result.status == 1 and "(not from an index), where the origin gives cpu/torch-2.9.1" in result.err


def test_a_warning_that_only_the_mirrors_workers_will_see_is_passed_on(mirror, origin):
    """They look for an expired nightly on a channel that the mirror does not have."""
    origin.add(f"/whl/nightly/cpu/torch-2.13.0.dev20260501+cpu-{FLEET_TAG}.whl")
    result = mirror(fleet="workers: [cpu]", requirements="torch==2.9.1.dev20250818")
    assert (
        result.status == 0 and "warning: requirements.txt on cpu, with the mirror: cannot read" in result.err
    )


def test_a_failed_run_publishes_nothing_and_the_next_resumes(mirror, origin, root):
    mirror(fleet="workers: [cpu]")
    before = {path: path.read_bytes() for path in root.rglob("*.html")}
    files = Files(origin, cuts=[300, 0, 0, 0])
    origin.intercept = lambda handler: "/cu128/torch-" in handler.path and files(handler)
    failed = mirror()
    assert (failed.status, failed.out) == (3, "") and "cut short" in failed.err
    assert {path: path.read_bytes() for path in root.rglob("*.html")} == before
    origin.requests.clear()
    assert mirror().status == 0 and listed_in(root) == NEEDED
    assert len(origin.downloads) == 1 and files.starts[-1] == 300


def test_after_every_write_each_listed_torch_has_all_that_goes_with_it(mirror, root, monkeypatch):
    write, seen = mirror_folder.write_atomically, []

    def write_and_read(path, data):
        write(path, data)
        if path.suffix == ".html":
            seen.append(listed_in(root))

    monkeypatch.setattr(mirror_folder, "write_atomically", write_and_read)
    mirror()
    with_torch = [listed for listed in seen if any("/torch-" in path for path in listed)]
    assert with_torch and len(with_torch) < len(seen)
    assert all({path for path in NEEDED if "/torch-" not in path} <= set(listed) for listed in with_torch)


def test_two_runs_at_once_download_each_wheel_once_and_lose_nothing(origin, root, tmp_path):
    (tmp_path / "requirements.txt").write_text(RECORDED)
    Files(origin, delay=0.5)
    runs = []
    for number, workers in enumerate(["cpu, l4", "l4, mi300x"]):
        (tmp_path / f"{number}.conf").write_text(f"workers: [{workers}]")
        command = [f"{number}.conf" if part == "fleet.conf" else part for part in COMMAND]
        runs.append(subprocess.Popen([sys.executable, "-m", "agent_torch", *command], cwd=tmp_path))
    assert [run.wait(120) for run in runs] == [0, 0]
    assert listed_in(root) == NEEDED == sorted(path[1:] for path in origin.downloads)


def test_a_damaged_wheel_is_replaced_and_a_deleted_one_unlisted(mirror, origin, root):
    mirror()
    (root / NEEDED[0]).write_bytes(b"damaged")
    for path in root.rglob("*rocm*.whl"):
        path.unlink()
    origin.requests.clear()
    assert mirror(fleet="workers: [cpu]").status == 0
    assert origin.downloads == [f"/{NEEDED[0]}"]
    assert listed_in(root) == [path for path in NEEDED if "rocm" not in path]


def test_a_wheel_that_changed_at_the_origin_is_never_swapped_silently(mirror, origin, root):
    origin.max_age = 0
    mirror()
    old = hashlib.sha256(origin.files[f"/{NEEDED[0]}"]).hexdigest()
    origin.add(f"/{NEEDED[0]}", files={"new": ""})
    new = hashlib.sha256(origin.files[f"/{NEEDED[0]}"]).hexdigest()
    result = mirror()
    assert result.status == 3 and old in result.err and new in result.err
    (root / NEEDED[0]).unlink()
    assert mirror().status == 0 and listed_in(root) == NEEDED


def test_no_credential_is_stored_or_shown(mirror, origin, root, monkeypatch):
    def guard(handler):
        if "Authorization" not in handler.headers or (
            ".whl" in handler.path and "s3cret" not in handler.path
        ):
            return handler.reply(401)
        page = origin.page(handler.path)
        return page and handler.reply(200, page.replace(b".whl#", b".whl?token=s3cret#"))

    origin.intercept = guard
    monkeypatch.setenv("AGENT_TORCH_INDEX_URL", origin.url.replace("://", "://me:s3cret@"))
    result = mirror()
    assert result.status == 0 and listed_in(root) == NEEDED
    assert "s3cret" not in result.out + result.err
    assert not [path for path in snapshot(root) if b"s3cret" in path.read_bytes()]


@pytest.mark.parametrize("tags", ["cp312-cp312-manylinux_2_28_x86_64", "py3-none-linux_x86_64"])
def test_a_wheel_for_later_pythons_is_refused_at_the_origin_and_on_the_mirror(
    origin, mirror, cli, root, tags
):
    name = f"torchvision-0.24.1+cpu-{tags}.whl"
    metadata = f"{wheel_metadata(name)}Requires-Python: >=3.12.2\n"
    origin.add(f"/whl/cpu/{name}", files={"torchvision-0.24.1+cpu.dist-info/METADATA": metadata})
    origin.add("/whl/cpu/torch-2.9.1+cpu-cp312-cp312-manylinux_2_28_x86_64.whl")
    page = f'<a href="../cpu/{name}" data-requires-python="&gt;=3.12.2">'.encode()
    origin.intercept = lambda handler: "torchvision/" in handler.path and handler.reply(200, page)
    fleet = 'workers { old { like: cpu, python: "3.12.1" }, new { like: cpu, python: "3.12" } }'
    assert mirror(fleet=fleet).status == 1
    for index in (origin.url, str(root / "whl")):
        result = cli("matrix", "requirements.txt", "--fleet", "fleet.conf", "--index-url", index, "--json")
        old, new = result.json["workers"].values()
        assert new["runs"]
        assert "needs Python >=3.12.2, and this worker has 3.12.1" in old["error"]["message"]


def test_a_mirror_can_be_filled_from_another_in_a_folder(mirror, root, tmp_path):
    mirror()
    copy = tmp_path / "copy"
    assert mirror("--index-url", str(root / "whl"), "--dest", str(copy)).status == 0
    assert listed_in(copy) == NEEDED


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ('{"format": 2}', "has format 2"),
        ("[]", "not a mirror's manifest"),
        ('{"format": 1, "whe', "not a mirror's manifest"),
        (
            json.dumps(
                {
                    "format": 1,
                    "wheels": [{"path": "whl/../../a.whl", "sha256": "0" * 64, "size": 1, "source": ""}],
                }
            ),
            "not a mirror's manifest",
        ),
    ],
    ids=["newer", "foreign", "cut", "leading outside"],
)
def test_a_manifest_that_cannot_be_used_stops_the_run_and_can_be_rebuilt(
    mirror, origin, root, manifest, message
):
    mirror()
    (root / "mirror.json").write_text(manifest)
    result = mirror()
    assert result.status == 2 and message in result.err
    (root / "mirror.json").unlink()
    origin.requests.clear()
    assert mirror().status == 0 and listed_in(root) == NEEDED and not origin.downloads


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["--dest", "fleet.conf"], 2, "is not a folder"),
        (["--dest", "fleet.conf/below"], 3, "cannot keep a mirror in"),
        (["--offline"], 2, "cannot be filled offline"),
    ],
)
def test_a_run_that_cannot_work_says_why(mirror, options, status, message):
    result = mirror(*options)
    assert result.status == status and message in result.err
