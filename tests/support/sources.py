"""Tiny source packages that need torch to build, as folders, sdists and git repositories."""

import io
import json
import subprocess
import tarfile

# It runs setup.py as setuptools would, so no index has to serve that. The wheel tells how it was built.
_BACKEND = """\
import json, os, runpy, sys, zipfile

def _stem():
    runpy.run_path("setup.py")
    return {stem!r}

def prepare_metadata_for_build_wheel(folder, config_settings=None):
    info = _stem() + ".dist-info"
    os.mkdir(os.path.join(folder, info))
    with open(os.path.join(folder, info, "METADATA"), "w") as file:
        file.write({metadata!r})
    return info

def build_wheel(folder, config_settings=None, metadata_directory=None):
    stem = _stem()
    torch = getattr(sys.modules.get("torch.version"), "__version__", None)
    with open({log!r}, "a") as log:
        print(json.dumps(dict(os.environ, torch=torch, settings=config_settings)), file=log)
    name, info = stem + "-py3-none-any.whl", stem + ".dist-info"
    with zipfile.ZipFile(os.path.join(folder, name), "w") as wheel:
        wheel.writestr(stem.split("-")[0] + ".py", "TORCH = %r" % torch)
        wheel.writestr(info + "/METADATA", {metadata!r})
        wheel.writestr(info + "/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
        paths = [*wheel.namelist(), info + "/RECORD"]
        wheel.writestr(paths[-1], "".join(path + ",,\\n" for path in paths))
    return name

build_editable = build_wheel
"""
IMPORTS_TORCH = "import torch.version\n"


class Project:
    """``builds`` has the variables of each wheel that was made of it, and its ``torch``."""

    def __init__(self, parent, name="ext", version="1.0", *, setup=IMPORTS_TORCH, requires=(), tools=()):
        self.stem = f"{name.replace('-', '_')}-{version}"
        self.folder, self._log = parent / self.stem, parent / f"{self.stem}.builds"
        fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        self._metadata = "\n".join([*fields, *(f"Requires-Dist: {each}" for each in requires), ""])
        system = f'requires = {json.dumps(list(tools))}\nbuild-backend = "backend"\nbackend-path = ["."]\n'
        self.files = {
            "setup.py": setup,
            "pyproject.toml": f"[build-system]\n{system}",
            "backend.py": _BACKEND.format(stem=self.stem, metadata=self._metadata, log=str(self._log)),
        }

    @property
    def builds(self):
        return list(map(json.loads, self._log.read_text().splitlines())) if self._log.exists() else []

    @property
    def torches(self):
        return [build["torch"] for build in self.builds]

    def write(self, subdirectory=""):
        (self.folder / subdirectory).mkdir(parents=True, exist_ok=True)
        for name, text in self.files.items():
            (self.folder / subdirectory / name).write_text(text)
        return self.folder

    def publish(self, index, folder="/simple"):
        """Put its sdist on the index, and return the URL."""
        path = f"{folder}/{self.stem}.tar.gz"
        index.files[path] = sdist(self.stem, {**self.files, "PKG-INFO": self._metadata})
        return index.origin + path

    def commit(self, subdirectory=""):
        """Commit its files to the branch main, and return the hash."""
        self.write(subdirectory)
        git = ["git", "-C", self.folder, "-c", "user.name=test", "-c", "user.email=test@example.test"]
        for arguments in (["init", "-b", "main"], ["add", "."], ["commit", "-m", "A change"]):
            subprocess.run([*git, *arguments], check=True, capture_output=True)
        return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()

    @property
    def repository(self):
        return f"git+file://localhost{self.folder}"


def sdist(stem, files):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for name, text in files.items():
            member = tarfile.TarInfo(f"{stem}/{name}")
            member.size, member.mtime = len(text), 1_700_000_000
            tar.addfile(member, io.BytesIO(text.encode()))
    return archive.getvalue()


def toolkit(folder, compiler, says):
    """A toolkit whose compiler only tells its version."""
    (folder / "bin").mkdir(parents=True, exist_ok=True)
    (folder / "bin" / compiler).write_text(f"#!/bin/sh\necho '{says}'\n")
    (folder / "bin" / compiler).chmod(0o755)
    return folder


def cuda(folder, release):
    return toolkit(folder, "nvcc", f"Cuda compilation tools, release {release}, V{release}.1")
