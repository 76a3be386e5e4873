"""The venv cache without what the store has: a cached venv lists those wheels, to install them again."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import shutil
import types
from pathlib import Path
from typing import Any, Callable, Collection, Iterator

from clearml_agent.helper.os import folder_cache

from agent_torch.environment.damage import recorded_files
from agent_torch.environment.distributions import metadata_folders
from agent_torch.environment.receipts import receipt_from, receipt_in, receipt_json
from agent_torch.environment.site import Environment
from agent_torch.model.errors import InstallError
from agent_torch.model.findings import Code
from agent_torch.model.settings import Settings
from agent_torch.model.wheel import Receipt
from agent_torch.plugin.log import optional, say
from agent_torch.plugin.task import Task

_LIST = "agent-torch-links.json"
# Marks a cached venv whose list we have installed, and not the agent.
_OURS = "agent-torch-build"
_LOCK_SECONDS = 30


def add_venv(venv: Path, manager: Any, task: Task, stock: Callable[[], Any]) -> Any:
    """Have the agent's package manager cache a venv."""
    venv, left_out = venv.absolute(), set()
    with optional("keep the store's files out of the venv cache"):
        sites = {
            site.resolve() for site in (*venv.glob("lib*/*/site-packages"), *venv.glob("Lib/site-packages"))
        }
        sites = {venv / site.relative_to(venv.resolve()) for site in sites}
        infos = [info for site in sites for info in metadata_folders(site)]
        receipts = {info: receipt for info in infos if (receipt := receipt_in(info))}
        linked = {info: receipt for info, receipt in receipts.items() if receipt.wheel}
        if linked and _is_lasting(task.settings, venv, manager.get_cache_folder()):
            files = {str(path) for info in linked for path in (info, *recorded_files(info, info.parent))}
            (venv / _LIST).write_text(json.dumps(list(map(receipt_json, linked.values()))), "utf-8")
            left_out = files
    try:
        if task.is_our_build:
            (venv / _OURS).touch()
        with _leaving_out(left_out) if left_out else contextlib.nullcontext():
            return stock()
    finally:
        for name in (_LIST, _OURS):
            (venv / name).unlink(missing_ok=True)


def _is_lasting(settings: Settings, venv: Path, venv_cache: object) -> bool:
    """False where the store seems to end with a container, while the venv cache is mounted into it."""
    store, inside, cache = (os.stat(str(place)).st_dev for place in (settings.cache_dir, venv, venv_cache))
    return "cache_dir" in settings.sources or store == cache or store != inside


def complete_venv(venv: Path, manager: Any, task: Task) -> bool:
    """Install what a restored venv lacks. If that fails, the agent must build on what is there."""
    is_ours = (venv / _OURS).exists()
    (venv / _OURS).unlink(missing_ok=True)
    is_complete = _complete(venv, manager, task.settings)
    task.is_our_build = is_ours and is_complete
    return is_complete


def _complete(venv: Path, manager: Any, settings: Settings) -> bool:
    try:
        links = list(map(receipt_from, json.loads((venv / _LIST).read_bytes())))
        (venv / _LIST).unlink()
    except FileNotFoundError:
        return True
    except (OSError, ValueError, TypeError):
        links = [None]
    try:
        if not (all(links) and _put_back(list(filter(None, links)), venv, settings)):
            raise InstallError("the store no longer has its wheels")
    except InstallError as error:
        say(Code.CACHE_UNUSABLE.note(f"the cached venv is built again: {error.message}"))
        _forget_last_entry(manager)
        return False
    return True


def _forget_last_entry(manager: Any) -> None:
    """The agent would never replace it, and the next build may link other wheels."""
    with optional("remove the cached venv"):
        lock = manager._get_cache_manager()._lock
        lock.acquire(timeout=_LOCK_SECONDS)
        try:
            shutil.rmtree(str(manager.get_last_used_entry_cache()))
        finally:
            lock.release()


def _put_back(receipts: list[Receipt], venv: Path, settings: Settings) -> bool:
    from agent_torch.downloads.store import Store
    from agent_torch.downloads.unpacked import compile_later
    from agent_torch.environment.trees import place

    python = venv.absolute() / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    with contextlib.ExitStack() as stack:
        environment, claim = stack.enter_context(Environment.claimed(str(python), say))
        store = stack.enter_context(Store(settings, say, environment.interpreter))
        trees = list(filter(None, map(store.reopen, receipts)))
        if len(trees) < len(receipts):
            return False
        claim.is_whole = False
        with environment.changing():
            for tree, receipt in zip(trees, receipts):
                place(tree, environment.interpreter, receipt)
            compile_later(trees, environment.interpreter)
        claim.is_whole = True
    return True


@contextlib.contextmanager
def _leaving_out(paths: Collection[str]) -> Iterator[None]:
    """The agent can leave out only the folders at the top, so it gets a ``copytree`` that knows better."""

    def ignored(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if os.path.join(folder, name) in paths]

    def copytree(src: str, dst: str, **options: Any) -> None:
        # Such as lib64, which leads to lib. The agent would copy all of it once more.
        if os.path.islink(src):
            os.symlink(os.readlink(src), dst)
            return
        shutil.copytree(src, dst, ignore=ignored, **options)
        # Python would import an emptied folder as a package.
        for folder in sorted(emptied(), reverse=True):
            if folder.startswith(os.path.join(src, "")):
                with contextlib.suppress(OSError):
                    os.rmdir(dst + folder[len(src) :])

    @functools.lru_cache(maxsize=None)
    def emptied() -> set[str]:
        folders = set(map(os.path.dirname, paths))
        return {str(parent) for folder in folders for parent in (folder, *Path(folder).parents)}

    folder_cache.shutil = types.SimpleNamespace(**{**vars(shutil), "copytree": copytree})
    try:
        yield
    finally:
        folder_cache.shutil = shutil
