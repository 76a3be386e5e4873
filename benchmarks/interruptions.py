"""Interrupts the install of a real torch at each step that handles it, and counts what is left.

    python -m benchmarks.interruptions torch-2.13.0+cpu-cp311-cp311-manylinux_2_28_x86_64.whl

The wheel is a CPU build for this Python. The old torch is that wheel under an older version, with one more
file and with a mark on each module, so that none may stay.
"""

import argparse
import collections
import random
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from tests.support import tools
from tests.support.index import Index
from tests.support.interruptions import (
    BEFORE_ANY_CHANGE,
    CASES,
    Saboteur,
    flaws_in,
    imported_version,
    publish,
)
from tests.support.wheels import record_row

DEPENDENCIES = ("filelock", "fsspec", "jinja2", "networkx", "setuptools", "sympy", "typing-extensions")
REAL_CASES = [(step, fault) for step, fault in CASES if step in ("fetch", "remove", "place", "finish")]
OLD = "2.11.0+cpu"
STALE = "torch/only_in_the_old_one.py"
NO_RETRIES = {"PIP_RETRIES": "0", "PIP_RESUME_RETRIES": "0", "UV_HTTP_RETRIES": "0"}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("wheel", type=Path)
    parser.add_argument("--installer", choices=["pip", "uv"], default="uv")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Index() as index:
        trial = Trial(Path(folder), index, args.wheel, args.installer)
        chance, counts = random.Random(args.seed), collections.Counter()
        for step, fault in REAL_CASES:
            outcome = trial.run(step, fault, chance)
            print(f"{step}, {fault}: {outcome}", file=sys.stderr, flush=True)
            counts.update(name for name in outcome if outcome[name])
    before = sum(step in BEFORE_ANY_CHANGE for step, _ in REAL_CASES)
    print(f"the old torch imports after {counts['kept']} of {before} faults in the fetch")
    print(f"one more run gives a whole environment after {counts['mended']} of {len(REAL_CASES)} faults")
    # The simulated full disk reports free room, so it stops the install only after the removal.
    return (counts["kept"], counts["mended"]) != (before - 1, len(REAL_CASES))


class Trial:
    def __init__(self, folder, index, wheel, installer):
        self.folder, self.index, self.python = folder, index, folder / "venv" / "bin" / "python"
        self.version = wheel.name.split("-")[1]
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
        pip = [self.python, "-m", "pip", "--quiet"]
        subprocess.run([*pip, "install", "--upgrade", "pip", *DEPENDENCIES], check=True, stdout=sys.stderr)
        if installer == "uv":
            subprocess.run([*pip, "uninstall", "--yes", "pip"], check=True)
        (self.site,) = (folder / "venv").glob("lib/*/site-packages")
        self.old = older_copy(wheel, folder)
        with zipfile.ZipFile(wheel) as archive:
            self.files = sum(name.startswith("torch/") for name in archive.namelist())
            self.modules = ["version.py", "nn/functional.py", "lib/libtorch_cpu.so"]
            metadata = archive.read(f"torch-{self.version}.dist-info/METADATA")
        for plain in ("2.0", "3.0"):
            publish(index, "2.4.0", plain)
        index.files[f"/whl/cpu/{wheel.name}"] = wheel.read_bytes()
        index.files[f"/whl/cpu/{wheel.name}.metadata"] = metadata
        self.saboteur = Saboteur(folder / "faults", folder / "venv", index)

    def run(self, step, fault, chance):
        assert self.start(f"torch @ {self.old.as_uri()}\nplain==2.0").wait() == 0
        # With the new torch in the store, nothing would be fetched.
        for wheel in (
            self.folder.glob(f"cache/wheels-1/*/*/torch-{self.version}-*") if step == "fetch" else ()
        ):
            wheel.unlink()
        new = f"torch=={self.version}\nplain==3.0"
        self.saboteur.lie_in_wait(
            step, chance, files=self.files, fresh=f"/torch/{chance.choice(self.modules)}"
        )
        process = self.start(new, **self.saboteur.environ)
        self.saboteur.strike(fault, lambda: process.pid, lambda: process.poll() is not None)
        process.wait()
        self.saboteur.repair()
        kept = step in BEFORE_ANY_CHANGE and imported_version(self.python) == OLD
        mended = self.start(new).wait() == 0 and imported_version(self.python) == self.version
        return {"kept": kept, "mended": mended and not flaws_in(self.site)}

    def start(self, text, **variables):
        (self.folder / "in.txt").write_text(text)
        options = ["--python", self.python, "--backend", "cpu", "--index-url", self.index.url]
        ours = {"AGENT_TORCH_CACHE_DIR": str(self.folder / "cache"), "PIP_COMPILE": "0", **NO_RETRIES}
        with open(self.folder / "log", "ab") as log:
            return subprocess.Popen(
                [sys.executable, "-m", "agent_torch", "install", self.folder / "in.txt", *options],
                env={**tools.installer_environ(self.index), **ours, **variables},
                stderr=log,
            )


def older_copy(wheel, folder):
    version = wheel.name.split("-")[1]
    path, info = folder / wheel.name.replace(version, OLD), f"torch-{OLD}.dist-info"
    with zipfile.ZipFile(wheel) as new, zipfile.ZipFile(path, "w") as old:
        old.writestr(STALE, "pass")
        rows = [record_row(STALE, b"pass")]
        for member in new.infolist():
            data, name = new.read(member), member.filename.replace(version, OLD)
            if name in ("torch/version.py", f"{info}/METADATA"):
                data = data.replace(version.encode(), OLD.encode())
            if name != f"{info}/RECORD" and not member.is_dir():
                data += b"\n# old\n" * name.endswith(".py")
                old.writestr(name, data)
                rows.append(record_row(name, data))
        old.writestr(f"{info}/RECORD", "".join([*rows, f"{info}/RECORD,,\n"]))
    return path


if __name__ == "__main__":
    sys.exit(main())
