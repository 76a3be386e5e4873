"""Stopping an install at one of its steps, doing something to it there, and judging what is left."""

import base64
import contextlib
import csv
import hashlib
import io
import os
import signal
import subprocess
import threading
import time
import zipfile
from pathlib import Path

FAULTS = ("SIGKILL", "SIGTERM", "full disk", "dying server")
STEPS = ("lookup", "resolve", "fetch", "remove", "place", "finish")
BEFORE_ANY_CHANGE = STEPS[:3]
# After the fetch, nothing asks the server.
CASES = [
    (step, fault) for step in STEPS for fault in FAULTS if step in BEFORE_ANY_CHANGE or fault != FAULTS[-1]
]
FILES = 30
SEED = int(os.environ.get("TEST_SEED", "0"))
_PATIENCE_SECONDS = 300


def in_turn(installers, cases):
    """Pairs each case with one installer, as all pairs take too long. Consecutive seeds cover the others."""
    return [(installers[(SEED + number) % len(installers)], case) for number, case in enumerate(cases)]


class Saboteur:
    """Programs that run with ``environ`` can be stopped as they change ``root``, or as they ask ``index``."""

    def __init__(self, folder, root, index):
        self._folder, self._index = folder, index
        folder.mkdir()
        source = Path(__file__).with_name("disk_faults.c")
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-w", "-o", folder / "faults.so", source, "-ldl"], check=True
        )
        self.environ = {
            "LD_PRELOAD": f"{folder}/faults.so",
            "FAULTS_FOLDER": str(folder),
            "FAULTS_ROOT": str(root),
        }
        self._released = threading.Event()
        self._trapped_path = None
        self._is_server_dead = False
        index.max_age = 0
        index.intercept = self._intercept

    def lie_in_wait(self, step, random, *, files=FILES, fresh=""):
        """``files`` is the number that torch has, and ``fresh`` marks one that only the new torch has."""
        self._released.clear()
        paths = {"lookup": "/whl/torch/", "resolve": "/simple/plain/", "fetch": "/whl/cpu/torch-"}
        self._trapped_path = paths.get(step)
        traps = {"remove": (files, "/torch/"), "place": (1, fresh), "finish": (2, "/agent-torch.json")}
        if step in traps:
            changes, text = traps[step]
            (self._folder / "trap").write_text(f"{random.randint(1, changes)} {text}")

    def await_arrival(self, has_ended):
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not (self._folder / "reached").exists():
            assert not has_ended(), "the install has ended before that step"
            assert time.monotonic() < deadline
            time.sleep(0.005)

    def strike(self, fault, pid_of_install, has_ended):
        """Wait until the step is reached. Returns the processes that were running there."""
        self.await_arrival(has_ended)
        processes = family_of(pid_of_install())
        if fault == "full disk":
            (self._folder / "full").touch()
        self._is_server_dead = fault == "dying server"
        for pid in {"SIGKILL": processes, "SIGTERM": processes[:1]}.get(fault, ()):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, getattr(signal, fault))
        # An installer that is let go at once could finish before its parent has seen the signal.
        deadline = time.monotonic() + 10
        while fault.startswith("SIG") and any(map(is_running, processes[1:])) and time.monotonic() < deadline:
            time.sleep(0.005)
        self.release()
        return processes

    def release(self):
        (self._folder / "trap").unlink(missing_ok=True)
        self._trapped_path = None
        self._released.set()

    def repair(self):
        self._is_server_dead = False
        for name in ("count", "reached", "full"):
            (self._folder / name).unlink(missing_ok=True)

    def _intercept(self, handler):
        path = handler.path
        is_fetch = handler.command == "GET" and not path.endswith(".metadata")
        if self._trapped_path and path.startswith(self._trapped_path) and is_fetch:
            (self._folder / "reached").touch()
            self._released.wait(_PATIENCE_SECONDS)
        if self._is_server_dead:
            handler.close_connection = True
            handler.reply(200, b"PK", {"Content-Length": 1000, "Content-Type": "text/html"})
        return self._is_server_dead


def family_of(pid):
    """A process, and then all its descendants."""
    parents = {int(name): _status(name)[1:2] for name in os.listdir("/proc") if name.isdecimal()}
    family = [pid]
    for member in family:
        family += [child for child, parent in parents.items() if parent == [str(member)]]
    return family


def is_running(pid):
    return _status(pid)[:1] not in ([], ["Z"], ["X"])


def _status(pid):
    """Its state, its parent and more; nothing once it is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(") ")[2].split()
    except OSError:
        return []


def publish(index, torch, plain):
    """A torch and a package that needs it, each with files that tell their version."""
    for path, requires in {
        f"/whl/cpu/torch-{torch}+cpu-py3-none-any.whl": [],
        f"/simple/plain-{plain}-py3-none-any.whl": ["torch"],
    }.items():
        name, version = path.rpartition("/")[2].split("-")[:2]
        modules = [
            *(f"part{number}" for number in range(FILES)),
            f"only_{version.split('+')[0].replace('.', '')}",
        ]
        files = {f"{name}/{module}.py": f"version = {version!r}\n" for module in modules}
        start = f"from . import {', '.join(modules)}\n__version__ = {version!r}\n"
        check = "".join(f"assert {module}.version == __version__\n" for module in modules)
        index.add(path, requires, {**files, f"{name}/__init__.py": start + check})
        if torch == "2.8.0":
            index.files[path] = _with_metadata_last(index.files[path])


def _with_metadata_last(wheel):
    """As the real torch has it."""
    archive = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(wheel)) as old, zipfile.ZipFile(archive, "w") as new:
        for member in sorted(old.infolist(), key=lambda member: ".dist-info" in member.filename):
            new.writestr(member, old.read(member))
    return archive.getvalue()


def imported_version(python, name="torch"):
    program = f"import {name}; print({name}.__version__)"
    return subprocess.run([python, "-c", program], capture_output=True, text=True).stdout.strip()


def flaws_in(site, names=("torch", "plain")):
    """All that is wrong with these packages' files, found without the product's own code."""
    flaws = [path.name for path in site.iterdir() if path.name.startswith(("~", ".agent-torch"))]
    for name in names:
        infos = list(site.glob(f"{name}-*.dist-info"))
        if len(infos) != 1 or not (infos[0] / "INSTALLER").exists():
            flaws.append(f"{name} has the metadata {infos}")
            continue
        rows = {
            site / path: digest
            for path, digest, _ in csv.reader((infos[0] / "RECORD").read_text().splitlines())
        }
        flaws += [f"{path} is not as recorded" for path in rows if rows[path] and _digest(path) != rows[path]]
        files = [path for path in (site / name).rglob("*") if path.is_file() and path.suffix != ".pyc"]
        flaws += [f"{path} belongs to nobody" for path in files if path not in rows]
    return flaws


def _digest(path):
    digest = hashlib.sha256(path.read_bytes() if path.is_file() else b"gone").digest()
    return f"sha256={base64.urlsafe_b64encode(digest).rstrip(b'=').decode()}"
