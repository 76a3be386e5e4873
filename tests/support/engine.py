"""A real Docker engine of the tests' own, and images for it that are made from this machine's programs.

It runs in namespaces of its own, with only loopback, and meets no other engine. Debian's packages are
unpacked, not installed. It needs root.
"""

import contextlib
import ctypes
import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from tests.support import tools
from tests.support.agent import NEWEST_AGENT, default_pip, python_release

_PACKAGES = ("docker.io", "containerd", "runc", "tini")
_PROGRAMS = "bash sh base64 cat chown cp dirname env id ls mkdir mktemp rm sleep stat uname whoami"
# What torch's wheels take from the system.
_LIBRARIES = (
    "libstdc++.so.6",
    "libgcc_s.so.1",
    "librt.so.1",
    "libdl.so.2",
    "libpthread.so.0",
    "libutil.so.1",
)
_UNUSED = ("site-packages", "test", "tests", "idlelib", "tkinter", "config-*", "*.opt-?.pyc", "_tkinter*")
_START = """\
ip link set lo up && mount -t tmpfs none /run && mount -t tmpfs none /opt && exec dockerd --config-file "$0"
"""
_START_SECONDS = 120
_CLONE_NEWNET = 0x40000000


class Engine(contextlib.ExitStack):
    """Runs for the length of a ``with`` block. Skips the test where it cannot.

    on_disk: whether images and containers lie on the disk, as in real use, and not in memory.
    """

    def __init__(self, *, on_disk=False):
        super().__init__()
        self._on_disk = on_disk

    def __enter__(self):
        if os.geteuid() or not all(map(shutil.which, ("apt-get", "dpkg", "unshare", "ip"))):
            pytest.skip("needs a Docker engine: root on Debian, with unshare and ip")
        programs = tools.built_once(("docker", *_PACKAGES), _unpack_engine)
        self.bin = programs / "usr" / "bin"
        # A socket's path must be short.
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="engine-")))
        self.environ = {"DOCKER_HOST": f"unix://{self._folder}/socket", "DOCKER_CONFIG": str(self._folder)}
        self._images = set()
        try:
            self._start(f"{self.bin}:{programs}/usr/sbin:{os.environ['PATH']}")
        except BaseException:
            self.close()
            raise
        return self

    def _start(self, path):
        config = {
            "hosts": [self.environ["DOCKER_HOST"]],
            "data-root": str(self._folder / "data") if self._on_disk else "/run/data",
            "exec-root": str(self._folder / "exec"),
            "pidfile": str(self._folder / "pid"),
            "deprecated-key-path": str(self._folder / "key.json"),
            "bridge": "none",
            "shutdown-timeout": 1,
            **dict.fromkeys(("iptables", "ip6tables", "ip-forward", "ip-masq"), False),
        }
        (self._folder / "daemon.json").write_text(json.dumps(config))
        log = self._folder / "log"
        with open(log, "wb") as output:
            command = ["unshare", "--net", "--mount", "sh", "-c", _START, self._folder / "daemon.json"]
            self._process = subprocess.Popen(command, env={"PATH": path}, stdout=output, stderr=output)
        self.callback(self._process.wait)
        self.callback(self._process.terminate)
        deadline = time.monotonic() + _START_SECONDS
        while "API listen on" not in log.read_text():
            if self._process.poll() is not None or time.monotonic() > deadline:
                pytest.skip(f"needs a Docker engine, which does not start here: {log.read_text()[-300:]}")
            time.sleep(0.1)

    def docker(self, *arguments):
        """Run the client, and return its output."""
        command = [self.bin / "docker", *map(str, arguments)]
        done = subprocess.run(command, env=self.environ, capture_output=True, text=True)
        assert not done.returncode, f"{done.stdout}{done.stderr}"
        return done.stdout

    def image(self, python, *requirements):
        """Name an image with this interpreter, the newest agent, and these packages of the registries."""
        key = ("image", os.path.realpath(python), NEWEST_AGENT, _PROGRAMS, *_LIBRARIES, *requirements)
        folder = tools.built_once(key, lambda folder: _make_image(folder, python, requirements))
        if folder.name not in self._images:
            self.docker(
                "import", "--change", "ENV PATH=/usr/local/bin:/bin", folder / "root.tar", folder.name
            )
            self._images.add(folder.name)
        return folder.name

    def changed(self, image, name, script, *arguments):
        """Name an image that is another one after a shell script."""
        self.docker("run", "--name", name, "--network", "host", *arguments, image, "bash", "-c", script)
        self.docker("commit", name, name)
        return name

    def remove_containers(self):
        if containers := self.docker("ps", "--all", "--quiet").split():
            # One that was started with --rm may be going already.
            command = [self.bin / "docker", "rm", "--force", *containers]
            subprocess.run(command, env=self.environ, capture_output=True)

    @contextlib.contextmanager
    def network(self):
        """Move this thread, and what it starts, to the engine's loopback. No registry is in reach there."""
        with open("/proc/thread-self/ns/net") as ours, open(f"/proc/{self._process.pid}/ns/net") as engines:
            _enter(engines)
            try:
                yield
            finally:
                _enter(ours)

    def arguments(self, cluster, **variables):
        """List docker's arguments for a container that reaches a cluster, and reports to it."""
        variables = {
            **tools.installer_variables(cluster.index.pypi_url),
            "VIRTUALENV_NO_PERIODIC_UPDATE": "1",
            "TPU_SKIP_MDS_QUERY": "1",
            **variables,
        }
        words = [
            "--pull=never",
            "--network",
            "host",
            "-v",
            f"{cluster.server.folder}:{cluster.server.folder}",
        ]
        for name, value in variables.items():
            words += [] if value is None else ["-e", f"{name}={value}"]
        return words

    def daemon(self, cluster, image, *, inside=None, config="", environ=None, arguments=(), **options):
        """Start a daemon in docker mode. ``inside`` has more variables for its containers."""
        keys = {
            "extra_docker_arguments": self.arguments(cluster, **(inside or {})),
            "disable_ssh_mount": True,
        }
        return cluster.daemon(
            config=f"agent: {json.dumps(keys)}\n{config}",
            environ={**self.environ, "CLEARML_DOCKER_SKIP_GPUS_FLAG": "1", **(environ or {})},
            arguments=[*arguments, "--docker", image],
            path=[self.bin, *options.pop("path", ())],
            **options,
        )


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot change the network namespace")


def _unpack_engine(folder):
    work = folder / "download"
    (work / "lists" / "partial").mkdir(parents=True)
    apt = ["apt-get", "-qq", "-o", f"Dir::State::Lists={work}/lists", "-o", f"Dir::Cache={work}"]
    for command in (["update"], ["download", *_PACKAGES]):
        if subprocess.run([*apt, *command], cwd=work, env=tools.REGISTRY_ENVIRON).returncode:
            pytest.skip("needs a Docker engine, which apt does not offer")
    for package in work.glob("*.deb"):
        subprocess.run(["dpkg", "--extract", package, folder], check=True)
    shutil.rmtree(work)


def _make_image(folder, python, requirements):
    root, release = folder / "root", python_release(python)
    local = root / "usr" / "local"
    facts = "import os, sys; print(os.path.realpath(sys.executable), os.path.dirname(os.__file__), sep='\\n')"
    executable, library = subprocess.check_output([python, "-c", facts], text=True).splitlines()
    shutil.copytree(library, local / "lib" / f"python{release}", ignore=shutil.ignore_patterns(*_UNUSED))
    for name in ("bin", "etc", "root", "tmp", "usr/local/bin", "usr/lib"):
        (root / name).mkdir(exist_ok=True)
    (root / "tmp").chmod(0o1777)
    (root / "etc" / "passwd").write_text("root:x:0:0::/root:/bin/bash\nuser:x:1234:1234::/tmp:/bin/bash\n")
    shutil.copy(executable, local / "bin" / f"python{release}")
    for name in ("python", "python3"):
        (local / "bin" / name).symlink_to(f"python{release}")
    for name in _PROGRAMS.split():
        shutil.copy(shutil.which(name), root / "bin")
    _copy_libraries(root, [executable, *(root / "bin").iterdir(), *local.rglob("*.so")])

    packages = [f"clearml-agent=={NEWEST_AGENT}", f"pip=={default_pip(release)}", *requirements]
    install = [python, "-m", "pip", "install", "--quiet", "--ignore-installed", "--prefix", local, *packages]
    subprocess.run(install, env=tools.REGISTRY_ENVIRON, check=True)
    subprocess.run(["tar", "-C", root, "-cf", folder / "root.tar", "."], check=True)
    shutil.rmtree(root)


def _copy_libraries(root, programs):
    """Put what the programs load where the loader looks by default, and the loader at its own path."""
    listing = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    libraries = set(map(Path, re.findall(r"=> (/\S+)", listing)))
    system = next(library.parent for library in libraries if library.name == "libc.so.6")
    for library in (*libraries, *(system / name for name in _LIBRARIES)):
        shutil.copy(library, root / "usr" / "lib")
    for loader in set(re.findall(r"^\t(/\S+)", listing, re.MULTILINE)):
        (root / loader[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(loader, root / loader[1:])
