"""The agent's cache of venvs: our keys, the findings kept with a venv, and what the store has of it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import shutil
from pathlib import Path
from typing import Any, Callable, Collection, Iterable, Sequence

import attrs

from agent_torch import __version__
from agent_torch.environment.damage import recorded_files
from agent_torch.environment.distributions import metadata_folders
from agent_torch.environment.interpreter import python_in_venv
from agent_torch.environment.receipts import receipt_from, receipt_in, receipt_json
from agent_torch.environment.site import Environment
from agent_torch.facts.stack import FAMILY
from agent_torch.model.credentials import hide_credentials
from agent_torch.model.errors import AgentTorchError, InstallError
from agent_torch.model.files import write_atomically
from agent_torch.model.findings import Code, Finding, Level
from agent_torch.model.line import Line
from agent_torch.model.settings import Settings
from agent_torch.model.wheel import Installed
from agent_torch.model.worker import Worker
from agent_torch.plugin import adapter
from agent_torch.plugin.log import explained, optional, say
from agent_torch.plugin.refusals import yield_to_a_better_worker
from agent_torch.plugin.task import Task

FINDINGS_FORMAT = 1
_FINDINGS = "agent-torch-findings.json"
# These are about the environment. The others are about one list, and a freeze of it finds the venv too.
_LASTING = (
    *(Code.ASSUMED_SUPPORT, Code.FOREIGN_BUILD, Code.IDLE_ACCELERATOR, Code.LIMITED_SUPPORT),
    *(Code.PACKAGE_DROPPED, Code.RUNTIME_SKIPPED, Code.VERSION_MOVED),
)
# Lists the packages that a cached venv lacks, as the store has them.
_LINKS = "agent-torch-links.json"
# Marks a cached venv whose list we have installed, and not the agent.
_OUR_MARK = "agent-torch-build"
# The worker's fields count instead of its file's name. Every other setting, a future one too, is in the key.
_IRRELEVANT = (
    "worker",
    "cache_dir",
    "timeout",
    "wheel_cache_gb",
    "verify",
    "on_refusal",
    "degrade_after",
    "pod_package",
    "sources",
)


def keep_findings(venv: Path, asked: Sequence[Line], findings: Sequence[Finding]) -> None:
    # The next task may have been recorded on the very Python that this one was moved to.
    rows = [finding.to_json() for finding in dict.fromkeys(findings) if finding.code is not Code.PYTHON_MOVED]
    kept = {"format": FINDINGS_FORMAT, "list": _digest(asked), "findings": rows}
    write_atomically(venv / _FINDINGS, json.dumps(kept).encode())


def kept_findings(venv: Path, asked: Sequence[Line]) -> list[Finding]:
    """Read the findings of a venv that still hold for these lines."""
    try:
        kept = json.loads((venv / _FINDINGS).read_bytes())
    except FileNotFoundError:
        return []
    findings = [Finding(Code(row["code"]), Level(row["level"]), row["message"]) for row in kept["findings"]]
    is_same_list = kept["list"] == _digest(asked)
    return [finding for finding in findings if is_same_list or finding.code in _LASTING]


def _digest(lines: Sequence[Line]) -> str:
    text = hide_credentials("\n".join(line.code for line in lines))
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def keys_for(task: Task, sections: Any, stock: Callable[[Any], list[str]]) -> list[str]:
    """Return the keys of a task's venv. Where we cannot choose there are none, and the install says why."""
    if task.has_leftover_torch and isinstance(sections, list):
        # The freeze pins that torch, and under its key the venv would pass for our choice.
        sections = [section for section in sections if section is not task.freeze]
    try:
        return salted(stock(sections), task.machine, task.settings, _inherited_family(task))
    except AgentTorchError:
        return []


def salted(keys: Iterable[str], worker: Worker, settings: Settings, image: Iterable[Installed]) -> list[str]:
    """Make keys differ wherever the choice could. ``image`` is the torch family that a venv inherits."""
    # Two cards of a kind get the same build as one.
    devices = tuple(sorted(set(worker.devices)))
    machine = attrs.evolve(worker, devices=devices, sources={}, device_names={}, memory_gb=None)
    facts = [
        __version__,
        machine.to_json(),
        attrs.asdict(settings, filter=lambda field, _: field.name not in _IRRELEVANT),
        [sorted(os.listdir(folder)) for folder in settings.find_links if os.path.isdir(folder)],
        sorted(f"{package.name} {package.version} {package.backend}" for package in image),
    ]
    # A new password changes no wheel.
    salt = hide_credentials(json.dumps(facts, sort_keys=True, indent=0))
    # The agent joins the keys into a folder's name, so they stay as short as its own.
    return [hashlib.sha256(f"{key} {salt}".encode()).hexdigest()[:32] for key in keys]


@functools.lru_cache(maxsize=1)
def _inherited_family(task: Task) -> list[Installed]:
    """List the system's torch family, if the venv will see it. An updated image keeps its name."""
    if not task.config("package_manager.system_site_packages") or task.agent.is_conda:
        return []
    installed = Environment(str(task.agent.package_api.python)).installed
    return [installed[name] for name in FAMILY if name in installed]


def add_venv(venv: Path, manager: Any, task: Task, stock: Callable[[], Any]) -> Any:
    """Have the agent's package manager cache a venv."""
    with optional("keep the findings with the venv"):
        keep_findings(Path(task.python).parent.parent, task.asked, task.findings)
    left_out = set()
    with optional("keep the store's files out of the venv cache"):
        found = (*venv.glob("lib*/*/site-packages"), *venv.glob("Lib/site-packages"))
        sites = {venv / site.resolve().relative_to(venv.resolve()) for site in found}
        infos = [info for site in sites for info in metadata_folders(site)]
        receipts = {info: receipt for info in infos if (receipt := receipt_in(info))}
        linked = {info: receipt for info, receipt in receipts.items() if receipt.wheel}
        if linked and _is_lasting(task.settings, venv, manager.get_cache_folder()):
            files = {str(path) for info in linked for path in (info, *recorded_files(info, info.parent))}
            (venv / _LINKS).write_text(json.dumps(list(map(receipt_json, linked.values()))), "utf-8")
            left_out = files
    try:
        if task.is_our_install:
            (venv / _OUR_MARK).touch()
        with adapter.caching_with(_copytree_without(left_out)) if left_out else contextlib.nullcontext():
            return stock()
    finally:
        for name in (_LINKS, _OUR_MARK):
            (venv / name).unlink(missing_ok=True)


def _is_lasting(settings: Settings, venv: Path, venv_cache: object) -> bool:
    """Tell whether the store lasts as the venv cache does. A container may have only that mounted."""
    store, inside, cache = (os.stat(str(place)).st_dev for place in (settings.cache_dir, venv, venv_cache))
    return "cache_dir" in settings.sources or store == cache or store != inside


@explained()
def complete_venv(venv: Path, manager: Any, task: Task) -> bool:
    """Install what a restored venv lacks. If that fails, the agent must build on what is there."""
    task.is_our_install = (venv / _OUR_MARK).exists()
    (venv / _OUR_MARK).unlink(missing_ok=True)
    try:
        if (venv / _LINKS).exists() and not _put_back(venv, task.settings):
            raise InstallError("the store no longer has its wheels")
    except InstallError as error:
        say(Code.CACHE_UNUSABLE.note(f"the cached venv is built again: {error.message}"))
        task.is_our_install = False
        # The agent would never replace it, and the next install may link other wheels.
        with optional("remove the cached venv"):
            adapter.remove_restored_entry(manager)
        return False
    return True


def _put_back(venv: Path, settings: Settings) -> bool:
    """Install the listed packages from the store. False if the list is damaged, or one is gone."""
    from agent_torch.downloads.store import Store
    from agent_torch.downloads.unpacked import compile_later
    from agent_torch.environment.trees import place

    try:
        rows = json.loads((venv / _LINKS).read_bytes())
        receipts = list(filter(None, map(receipt_from, rows)))
        (venv / _LINKS).unlink()
    except (OSError, ValueError, TypeError):
        return False
    with contextlib.ExitStack() as stack:
        environment = stack.enter_context(Environment.claimed(python_in_venv(venv.absolute()), say))
        store = stack.enter_context(Store(settings, say, environment.interpreter))
        trees = list(filter(None, map(store.reopen, receipts)))
        if len(trees) < len(rows):
            return False
        with environment.changing():
            for tree, receipt in zip(trees, receipts):
                place(tree, environment.interpreter, receipt)
            compile_later(trees, environment.interpreter)
    return True


def _copytree_without(paths: Collection[str]) -> Callable[..., None]:
    """Make a ``copytree`` that leaves out these paths. The agent can leave out only folders at the top."""
    folders = set(map(os.path.dirname, paths))
    emptied = {str(parent) for folder in folders for parent in (folder, *Path(folder).parents)}

    def ignored(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if os.path.join(folder, name) in paths]

    def copytree(src: str, dst: str, **options: Any) -> None:
        # Such as lib64, which leads to lib. The agent would copy all of it once more.
        if os.path.islink(src):
            os.symlink(os.readlink(src), dst)
            return
        shutil.copytree(src, dst, ignore=ignored, **options)
        # Python would import an emptied folder as a package.
        for folder in sorted(emptied, reverse=True):
            if folder.startswith(os.path.join(src, "")):
                with contextlib.suppress(OSError):
                    os.rmdir(dst + folder[len(src) :])

    return copytree


def review_venv(task: Task) -> None:
    """Say what a restored venv holds, and repeat what was said of it. Its devices may not work today."""
    with optional("read the environment"):
        if packages := task.stack:
            say(f"worker: {task.worker}")
            say(f"reusing {', '.join(f'{package.name} {package.version}' for package in packages)}")
        for finding in kept_findings(Path(task.python).parent.parent, task.lines()):
            task.findings.append(finding)
            say(finding)
    task.given_torch = task.inherited_torch
    task.verify()
    yield_to_a_better_worker(task)
