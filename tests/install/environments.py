"""Real virtual environments with real installers, and an index of tiny torch builds for them."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from agent_torch.cli.main import main
from agent_torch.environment.distributions import installed_packages
from tests.support import tools

# The agent's pip on Python 3.8, on 3.11, and a current one.
PIPS = {
    "pip-20.1.1": ("3.8", "pip==20.1.1"),
    "pip-22.2.2-legacy": ("3.11", "pip==22.2.2"),
    "pip": ("3.12", "pip>=25"),
}
# Without the store, uv fetches each wheel itself. So it does after any failure of the store.
ALONE = " alone"
WITH_STORE = ["uv", *PIPS]
WITHOUT_STORE = ["uv" + ALONE, "pip" + ALONE]

LINUX = {"os": "linux", "arch": "x86_64", "glibc": "2.35", "python": "3.11"}
WORKERS = {
    "cpu": LINUX,
    "old-gpu": {**LINUX, "accelerator": "cuda", "driver": "520.61.05", "devices": ["7.5"]},
    "gpu": {**LINUX, "accelerator": "cuda", "driver": "560.35.03", "devices": ["8.0"]},
    "amd": {**LINUX, "accelerator": "rocm", "devices": ["gfx90a"]},
    "tpu": {**LINUX, "accelerator": "tpu", "devices": ["v5e"]},
}


def installers(*names, but=None):
    """The named installers, or else every one, as test parameters. All but uv wait for a release."""
    return [
        name if name == "uv" else pytest.param(name, marks=[pytest.mark.slow, pytest.mark.release])
        for name in names or WITH_STORE + WITHOUT_STORE
        if name != but
    ]


# For what each pip does in its own way, or is asked to do.
with_each_installer = pytest.mark.parametrize(
    "env", ["uv", *(pytest.param(name, marks=pytest.mark.slow) for name in PIPS)], indirect=True
)


def _base_python(installer):
    if installer in PIPS:
        return tools.find_python(PIPS[installer][0])
    # The tests' releases of torch and torch_xla are on PyPI only for these Pythons.
    suits = installer != "uv" or (3, 10) <= sys.version_info < (3, 13)
    return sys.executable if suits else tools.find_python("3.11")


class Environment:
    """A new virtual environment. ``installer`` is uv, a key of PIPS, or ``local-pip[-legacy]``."""

    def __init__(self, folder, installer, index, monkeypatch, capfd):
        if installer in WITHOUT_STORE:
            monkeypatch.setenv("AGENT_TORCH_WHEEL_CACHE_GB", "0")
        installer = installer.replace(ALONE, "")
        self.folder, self.installer, self.index, self._capfd = folder, installer, index, capfd
        self._monkeypatch = monkeypatch
        base = _base_python(installer)
        subprocess.run([base, "-m", "venv", "--without-pip", folder / "venv"], check=True)
        self.python = str(folder / "venv" / "bin" / "python")
        (self.site,) = (folder / "venv").glob("lib/*/site-packages")
        if installer in PIPS:
            (source,) = tools.virtual_environment(PIPS[installer][1], python=base).glob("lib/*/site-packages")
        else:
            source = Path(sysconfig.get_path("purelib"))
        if installer != "uv":
            for part in [*source.glob("pip"), *source.glob("pip-*.dist-info")] or pytest.skip("needs pip"):
                shutil.copytree(part, self.site / part.name)

        environ = tools.installer_environ(index)
        for name in set(os.environ) - set(environ):
            monkeypatch.delenv(name)
        if installer.endswith("legacy"):
            environ["PIP_USE_DEPRECATED"] = "legacy-resolver"
        (folder / "tmp").mkdir()
        monkeypatch.setattr("tempfile.tempdir", str(folder / "tmp"))
        for name, value in {**environ, **index.other_hosts}.items():
            monkeypatch.setenv(name, value)

    @property
    def is_legacy(self):
        return self.installer.endswith(("legacy", "20.1.1"))

    @property
    def versions(self):
        return {
            name: str(each.version) for name, each in installed_packages(self.python).items() if name != "pip"
        }

    @property
    def leftovers(self):
        return list((self.folder / "tmp").iterdir())

    def snapshot(self):
        """Changes whenever a package is installed, even over itself."""
        return {path: path.stat().st_mtime_ns for path in self.site.glob("*.dist-info/METADATA")}

    def command(self, *arguments, worker="cpu", status=0, mirror=True):
        """What the command wrote to stderr. Its stdout is in ``output``."""
        description = self.folder / "worker.json"
        description.write_text(json.dumps(WORKERS[worker]))
        options = ["--worker", str(description)]
        options += ["--python", self.python] * (arguments[0] != "resolve")
        options += ["--index-url", self.index.url] * mirror
        self.index.requests.clear()
        self._capfd.readouterr()
        outcome = main([*map(str, arguments), *options])
        self.output, log = self._capfd.readouterr()
        self.status = outcome
        assert outcome in (status if isinstance(status, tuple) else [status]), log
        return log

    def install(self, text, *options, **keywords):
        path = self.folder / "requirements.txt"
        path.write_text(text)
        return self.command("install", path, *options, **keywords)

    def run_installer(self, *arguments):
        """The installer by itself, as a user would run it."""
        uv = [sys.executable, "-m", "uv", "pip", "install", "--python", self.python]
        command = uv if self.installer == "uv" else [self.python, "-m", "pip", "install"]
        return subprocess.run(
            [*command, *map(str, arguments)], capture_output=True, text=True, cwd=self.folder
        )

    def put(self, *requirements):
        result = self.run_installer("--no-deps", *requirements)
        assert result.returncode == 0, result.stderr

    def forget(self, *names, cache):
        """Start without these packages, and without what we have seen of the index."""
        for name in names:
            for path in [self.site / name, *self.site.glob(f"{name}-*.dist-info")]:
                shutil.rmtree(path, ignore_errors=True)
        self._monkeypatch.setenv("AGENT_TORCH_CACHE_DIR", str(self.folder / f"cache-{cache}"))

    def inherit(self, *requirements):
        """Install into a folder outside the environment, which sees it as it would an image's packages."""
        image = self.folder / "image"
        self.put("--target", image, *requirements)
        for record in image.glob("*/direct_url.json"):
            record.unlink()
        (self.site / "image.pth").write_text(f"{image}\n")
