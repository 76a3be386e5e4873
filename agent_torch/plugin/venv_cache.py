"""The venv cache without what the store has: a cached venv lists those wheels, to link them again."""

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
from agent_torch.environment.links import Link, is_edited, link_from, link_of
from agent_torch.environment.site import Environment
from agent_torch.install.building.build_receipts import is_built_from_a_location
from agent_torch.model.errors import InstallError
from agent_torch.model.findings import Code
from agent_torch.model.settings import Settings
from agent_torch.plugin.log import optional, say

_LIST = "agent-torch-links.json"
_LOCK_SECONDS = 30


def add_venv(venv: Path, manager: Any, settings: Settings, stock: Callable[[], Any]) -> Any:
    """Have the agent's package manager cache a venv."""
    venv, left_out = venv.absolute(), set()
    with optional("keep the store's files out of the venv cache"):
        sites = {
            site.resolve() for site in (*venv.glob("lib*/*/site-packages"), *venv.glob("Lib/site-packages"))
        }
        sites = {venv / site.relative_to(venv.resolve()) for site in sites}
        infos = [info for site in sites for info in metadata_folders(site)]
        if any(map(is_built_from_a_location, infos)):
            # On a hit the agent would install checkouts and folders again, its own way.
            say("this venv will not be cached, as the source of a package that we have built may change")
            return None
        links = {info: link_of(info) for info in infos}
        linked = {info: link for info, link in links.items() if link and not is_edited(info)}
        if linked and _is_lasting(settings, venv, manager.get_cache_folder()):
            files = {str(path) for info in linked for path in (info, *recorded_files(info, info.parent))}
            (venv / _LIST).write_text(json.dumps([link.to_json() for link in linked.values()]), "utf-8")
            left_out = files
    try:
        with _leaving_out(left_out) if left_out else contextlib.nullcontext():
            return stock()
    finally:
        (venv / _LIST).unlink(missing_ok=True)


def _is_lasting(settings: Settings, venv: Path, venv_cache: object) -> bool:
    """False where the store seems to end with a container, while the venv cache is mounted into it."""
    store, inside, cache = (os.stat(str(place)).st_dev for place in (settings.cache_dir, venv, venv_cache))
    return "cache_dir" in settings.sources or store == cache or store != inside


def complete_venv(venv: Path, manager: Any, settings: Settings) -> bool:
    """Link what a restored venv lacks. If that fails, the agent must build on what is there."""
    try:
        links = list(map(link_from, json.loads((venv / _LIST).read_bytes())))
        (venv / _LIST).unlink()
    except FileNotFoundError:
        return True
    except (OSError, ValueError, TypeError):
        links = [None]
    try:
        if not (all(links) and _link(list(filter(None, links)), venv, settings)):
            raise InstallError("the store no longer has its torch stack")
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


def _link(links: list[Link], venv: Path, settings: Settings) -> bool:
    from agent_torch.downloads.store import Store

    python = venv.absolute() / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    with Environment.claimed(str(python), say) as (environment, claim):
        store = Store(settings, say, environment.interpreter)
        if not store.reopen(links):
            return False
        claim.is_whole = False
        store.link(links)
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
