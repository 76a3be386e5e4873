"""Real ``clearml-agent`` daemons with this project installed, pulling from the stand-in server.

    def test_replay(index, tmp_path):
        index.add("/whl/cpu/torch-2.4.0+cpu-py3-none-any.whl")
        with Cluster(index, tmp_path) as cluster:
            task = cluster.daemon(worker="t4").run("torch==2.4.0", "import torch")
        assert task.installed["torch"] == "2.4.0+cpu"

Each daemon has its own home folder and configuration, and its own queue unless it is given one. To run
several at once, ``submit`` to each and then ``wait`` for each.
"""

import contextlib
import hashlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from tests.support import tools
from tests.support.agent_server import ApiServer

ROOT = Path(__file__).resolve().parents[2]
AGENTS = ("1.9.3", "2.0.7", "3.0.3")
NEWEST_AGENT = AGENTS[-1]
_ENDED = ("completed", "failed", "stopped")


def agent_environment(version=NEWEST_AGENT, python=sys.executable, plugin=True):
    """The prefix of a shared environment with that agent and, if ``plugin``, this checkout (editable)."""
    if not plugin:
        return tools.virtual_environment(f"clearml-agent=={version}", python=python)

    def build(prefix):
        install = [prefix / "bin" / "python", "-m", "pip", "install", f"clearml-agent=={version}", "-e", ROOT]
        for command in ([python, "-m", "venv", prefix], install):
            subprocess.run(command, env=tools.REGISTRY_ENVIRON, check=True)

    packaging = b"".join((ROOT / name).read_bytes() for name in ("setup.cfg", "agent_torch.pth", "_build.py"))
    key = ("agent", version, os.path.realpath(python), str(ROOT), hashlib.sha256(packaging).hexdigest())
    return tools.built_once(key, build)


def python_release(python):
    program = "import sys; print(*sys.version_info[:2], sep='.')"
    return subprocess.check_output([python, "-c", program], text=True).strip()


def default_pip(release):
    """The pip that the agent's default ``pip_version`` gives a task on this Python."""
    minor = int(release.split(".")[1])
    return "20.1.1" if minor < 10 else "22.2.2" if minor < 12 else "25.3"


class Cluster(contextlib.ExitStack):
    """One API server and its daemons, all stopped on exit. ``index`` serves their wheels.

    real: a RealServer to use in place of the stand-in.
    """

    def __init__(self, index, folder, real=None):
        super().__init__()
        self.index = index
        self.folder = Path(folder)
        (self.folder / "tasks").mkdir(parents=True)
        self.server = self.enter_context(ApiServer(self.folder / "tasks", real))
        # The agent installs Cython before every task that names no Python, or an old one.
        index.add("/simple/Cython-3.0.0-py3-none-any.whl")

    def daemon(self, queue=None, **options):
        """Start a daemon. See Daemon for the options."""
        daemon = Daemon(self, queue or f"queue{len(self.server.queues)}", **options)
        self.callback(daemon.stop)
        return daemon

    def publish_pip(self, version):
        """Put a real pip on the stand-in for PyPI, and return the folder that holds its wheel."""
        folder = tools.downloaded_wheels(f"pip=={version}")
        for wheel in folder.glob("*.whl"):
            self.index.files[f"/simple/{wheel.name}"] = wheel.read_bytes()
        return folder


class Daemon:
    """A running ``clearml-agent daemon``.

    name: its worker ID, which daemons that share a queue need; by default the queue's name.
    worker: a worker's name, file or fields; by default the plugin detects this machine.
    settings: more keys for the ``agent_torch`` block; None leaves a key out. The hosts are the index's.
    config: HOCON that follows the basic configuration, such as
        ``agent.package_manager.system_site_packages: true``.
    environ, arguments: more variables and options for the daemon. None leaves a variable out.
    path: folders with more programs for it, such as uv.
    version, python: the agent's release, and the interpreter that it and its tasks run on.
    python_binary: another interpreter for its tasks, such as one whose system packages hold a torch.
    plugin: whether this project is installed beside the agent.
    registries: whether pip reaches the real package registries instead of the index's stand-in for PyPI.
    started: whether a daemon runs. Without one, ``execute`` runs a task.
    """

    def __init__(
        self,
        cluster,
        queue,
        *,
        name=None,
        worker=None,
        settings=None,
        config="",
        environ=None,
        arguments=(),
        path=(),
        version=NEWEST_AGENT,
        python=sys.executable,
        python_binary=None,
        plugin=True,
        registries=False,
        started=True,
    ):
        # Only the proxy stops an older daemon's update check.
        assert version == NEWEST_AGENT or not (registries and started)
        self.cluster = cluster
        self.queue = queue
        self.name = name or queue
        self.home = cluster.folder / self.name
        self.prefix = agent_environment(version, python, plugin)
        self.config_file = self.home / "clearml.conf"
        self._release = python_release(python_binary or python)
        self._binary = "python" if python_binary else f"python{self._release}"
        (self.home / "tmp").mkdir(parents=True)
        self.config_file.write_text(f"{self._basic_config(worker, settings, python_binary)}\n{config}\n")
        environ = {**self._basic_environ(registries, path), **(environ or {})}
        self.environ = {name: value for name, value in environ.items() if value is not None}
        cluster.server.queue_id(queue)
        self._process = None
        self._is_dismissed = False
        if started:
            self._start("daemon", "--foreground", "--queue", queue, *arguments)

    def _start(self, *arguments):
        self.start_python("-m", "clearml_agent", *arguments)

    def start_python(self, *arguments):
        """Start the agent's Python in place of a daemon, as for the Kubernetes glue."""
        with open(self.home / "daemon.log", "wb") as output:
            self._process = subprocess.Popen(
                [self.prefix / "bin" / "python", "-u", *arguments],
                env=self.environ,
                cwd=self.home,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def log(self):
        return (self.home / "daemon.log").read_text(errors="replace")

    @property
    def pid(self):
        return self._process.pid

    def submit(self, requirements="", program="", **options):
        """Queue a task. See ApiServer.add_task for the options."""
        options.setdefault("binary", self._binary)
        return self.cluster.server.enqueue(self.queue, requirements, program, **options)

    def wait(self, task, expect="completed", timeout=300):
        """The task once it has ended, which it must as ``expect`` says, unless that is None."""
        deadline = time.monotonic() + timeout
        while task.status not in _ENDED:
            assert self._process.poll() is None, f"the daemon has ended:\n{self.log}"
            assert time.monotonic() < deadline, f"the task is still {task.status}:\n{self.log}"
            time.sleep(0.05)
        assert expect in (None, task.status), f"the task has {task.status}:\n{task.log}"
        return task

    def run(self, requirements="", program="", *, expect="completed", timeout=300, **options):
        return self.wait(self.submit(requirements, program, **options), expect, timeout)

    def execute(self, requirements="", program="", *, expect="completed", timeout=300, **options):
        """Run a task to its end with ``clearml-agent execute``."""
        task = self.cluster.server.add_task(requirements, program, **{"binary": self._binary, **options})
        self._start("execute", "--full-monitoring", "--id", task.id)
        self._process.wait(timeout)
        return self.wait(task, expect)

    def exit_status(self, timeout=60):
        return self._process.wait(timeout)

    @property
    def has_crashed(self):
        return not self._is_dismissed and self._process.poll() is not None

    @contextlib.contextmanager
    def paused(self):
        """It takes no task within the ``with`` block, and the server still lists it, as if it were busy."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def shut_down(self, timeout=60):
        """End it as a service manager does, so that it signs off at the server."""
        self._is_dismissed = True
        self._process.terminate()
        self._process.wait(timeout)

    def stop(self):
        self._is_dismissed = True
        if self._process and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _basic_config(self, worker, settings, python_binary):
        if isinstance(worker, dict):
            (self.home / "worker.json").write_text(json.dumps(worker))
            worker = self.home / "worker.json"
        index, url = self.cluster.index, self.cluster.server.url
        block = {
            "index_url": index.url,
            "storage_url": index.storage_url,
            "extensions_url": index.extensions_url,
            "worker": worker,
            **(settings or {}),
        }
        keys = {
            **{f"api.{name}_server": url for name in ("api", "web", "files")},
            "api.credentials": dict(zip(("access_key", "secret_key"), self.cluster.server.keys)),
            "agent.worker_id": self.name,
            "agent.python_binary": python_binary or "",
            "agent.disable_agent_update_check": True,
            "agent.crash_on_exception": True,
            # For the agent's own resolver, where a test switches the plugin off.
            "agent.cuda_version": 124,
            "agent.package_manager.extra_index_url_template": f"{index.url}/cu{{}}/",
            "agent.package_manager.torch_page": f"{index.url}/cu{{}}/torch_stable.html",
            "agent.venvs_cache.free_space_threshold_gb": 0,
            "agent.package_manager.agent_torch": {key: block[key] for key in block if block[key] is not None},
        }
        return "\n".join(f"{key}: {json.dumps(value, default=str)}" for key, value in keys.items())

    def _basic_environ(self, registries, path):
        base = tools.REGISTRY_ENVIRON if registries else tools.installer_environ(self.cluster.index)
        foreign = (
            "AGENT_TORCH_",
            "CLEARML_",
            "TRAINS_",
            "CUDA_",
            "NVIDIA_",
            "PYTHON",
            "VIRTUAL_ENV",
            "CONDA",
            "MAMBA_",
            "PYENV_ROOT",
            "XDG_DATA_HOME",
            "UV_PYTHON",
        )
        environ = {name: value for name, value in base.items() if not name.startswith(foreign)}
        if registries:
            # A machine's own constraints may pin torch.
            environ["PIP_CONSTRAINT"] = os.devnull
        else:
            proxy = self.cluster.server.url
            for name, value in {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "127.0.0.1"}.items():
                environ[name] = environ[name.upper()] = value
        pip = default_pip(self._release)
        return {
            **environ,
            "HOME": str(self.home),
            "TMPDIR": str(self.home / "tmp"),
            "PATH": os.pathsep.join(map(str, [self.prefix / "bin", *path, environ["PATH"]])),
            "CLEARML_CONFIG_FILE": str(self.config_file),
            "CLEARML_AGENT_QUEUE_POLL_FREQ_SEC": "0.2",
            "TPU_SKIP_MDS_QUERY": "1",
            "UV_PYTHON_DOWNLOADS": "never",
            # Linking to a compiled copy of the pip that the agent wants saves each task several seconds.
            "VIRTUALENV_PIP": pip,
            "VIRTUALENV_EXTRA_SEARCH_DIR": str(self.cluster.publish_pip(pip)),
            "VIRTUALENV_OVERRIDE_APP_DATA": str(tools.TOOLS / "virtualenv"),
            "VIRTUALENV_SYMLINK_APP_DATA": "1",
            "VIRTUALENV_NO_PERIODIC_UPDATE": "1",
        }
