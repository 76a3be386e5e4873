"""What a folder of source tells about its build, read without running any of it."""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import os
import re
import warnings
from pathlib import Path
from typing import Any, Iterator, Mapping

from agent_torch.environment.distributions import text_if_any
from agent_torch.inputs.sections import toml_values
from agent_torch.model.errors import InputError
from agent_torch.model.files import file_sha256
from agent_torch.model.requires import Need, metadata_fields, read_needs

_CONDITIONAL = (ast.If, ast.IfExp, ast.Try, ast.FunctionDef, ast.Lambda)
# What tools and earlier builds leave in a folder.
_DEBRIS = re.compile(r"\.git|\.hg|\.eggs|\.tox|\.\w+_cache|__pycache__|.*\.egg-info")
_OUTPUT_FOLDERS = ("build", "dist")


class SourceTree:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._setup_text = text_if_any(folder / "setup.py")
        self._pyproject = _read_toml(folder / "pyproject.toml")
        self._metadata = metadata_fields(text_if_any(folder / "PKG-INFO"))

    def field(self, name: str) -> str | None:
        """Its ``name`` or ``version``, where that is spelled out."""
        stated = [*self._metadata[name], self._table("project").get(name)]
        keywords = [keyword for call in self._calls("setup") for keyword in call.keywords]
        stated += [getattr(keyword.value, "value", None) for keyword in keywords if keyword.arg == name]
        return next((value for value in stated if isinstance(value, str)), None)

    @property
    def requires(self) -> list[str]:
        """Its dependencies, as far as they are known before a build."""
        return self._metadata["requires-dist"] or _strings(self._table("project").get("dependencies"))

    @property
    def build_needs(self) -> list[Need] | None:
        """None where it declares no build system."""
        system = self._table("build-system")
        return read_needs(_strings(system["requires"])) if "requires" in system else None

    @property
    def needs_torch(self) -> bool:
        """Whether its build declares torch, or imports it whatever happens."""
        if any(need.name == "torch" for need in self.build_needs or ()):
            return True
        return self._imports_torch(self.folder / "setup.py", set())

    @property
    def may_need_torch(self) -> bool:
        """Whether it needs torch, or imports it in a function, a branch or a ``try``."""
        return self.needs_torch or bool(re.search(r"\b(import|from) torch\b", self._setup_text))

    def always_calls(self, *functions: str) -> bool:
        return bool(self._calls(*functions))

    def mentions(self, *words: str) -> bool:
        return any(word in self._setup_text for word in words)

    def digest(self) -> str:
        """A hash of its files' names and contents. Raises OSError."""
        digest = hashlib.sha256()
        for path in sorted(self._files()):
            digest.update(os.fsencode(f"{path.relative_to(self.folder).as_posix()}\0{file_sha256(path)}"))
        return digest.hexdigest()

    def _files(self) -> Iterator[Path]:
        seen = set()
        for parent, folders, names in os.walk(self.folder, followlinks=True):
            real = os.path.realpath(parent)
            if real in seen or "pyvenv.cfg" in names:
                folders.clear()
                continue
            seen.add(real)
            outputs = _OUTPUT_FOLDERS if Path(parent) == self.folder else ()
            folders[:] = sorted(name for name in folders if not (_DEBRIS.fullmatch(name) or name in outputs))
            paths = (Path(parent, name) for name in names if not _DEBRIS.fullmatch(name))
            yield from filter(Path.is_file, paths)

    def _table(self, name: str) -> Mapping[str, Any]:
        table = self._pyproject.get(name)
        return table if isinstance(table, dict) else {}

    def _calls(self, *functions: str) -> list[ast.Call]:
        calls = (node for node in self._setup if isinstance(node, ast.Call))
        return [call for call in calls if _last_name(call.func) in functions]

    @functools.cached_property
    def _setup(self) -> list[ast.AST]:
        return _always_run(self.folder / "setup.py")

    def _imports_torch(self, module: Path, seen: set[Path]) -> bool:
        """Follow the imports of its own modules too: setup.py often asks the package for its version."""
        seen.add(module)
        for node in _always_run(module):
            for start, parts in _imported(node, module, self.folder):
                if start == self.folder and parts[:1] == ["torch"]:
                    return True
                if any(self._imports_torch(own, seen) for own in _modules(start, parts) if own not in seen):
                    return True
        return False


def _always_run(module: Path) -> list[ast.AST]:
    """The nodes of a script that no condition guards. The installer will say what is wrong with one."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            nodes: list[ast.AST] = [ast.parse(text_if_any(module))]
    except (SyntaxError, ValueError, RecursionError):
        return []
    for node in nodes:
        if isinstance(node, ast.If) and "__main__" in ast.dump(node.test):
            nodes += node.body
        elif not isinstance(node, _CONDITIONAL):
            nodes += ast.iter_child_nodes(node)
    return nodes


def _imported(node: ast.AST, module: Path, root: Path) -> list[tuple[Path, list[str]]]:
    """For each name that a statement imports: the folder where the search starts, and its parts."""
    if isinstance(node, ast.Import):
        return [(root, alias.name.split(".")) for alias in node.names]
    if not isinstance(node, ast.ImportFrom) or node.level > len(module.parents):
        return []
    start = module.parents[node.level - 1] if node.level else root
    package = node.module.split(".") if node.module else []
    return [(start, [*package, alias.name]) for alias in node.names]


def _modules(start: Path, parts: list[str]) -> Iterator[Path]:
    for part in parts:
        yield from filter(os.path.isfile, (start / f"{part}.py", start / part / "__init__.py"))
        start /= part


def _last_name(function: ast.expr) -> str:
    return getattr(function, "id", "") or getattr(function, "attr", "")


def _strings(value: object) -> list[str]:
    return [each for each in value if isinstance(each, str)] if isinstance(value, list) else []


def _read_toml(path: Path) -> Mapping[str, Any]:
    """Read a file, if it is there and sound. The installer will say what is wrong with another."""
    if os.path.isfile(path):
        with contextlib.suppress(InputError):
            return toml_values(text_if_any(path), str(path))
    return {}
