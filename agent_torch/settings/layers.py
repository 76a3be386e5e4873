"""Where settings come from. Each place yields raw settings, which are parsed only if they win."""

from __future__ import annotations

import json
import re
from typing import Any, Iterator, Mapping, NamedTuple

from agent_torch.model.credentials import hide_credentials
from agent_torch.model.errors import InputError
from agent_torch.model.versions import backend_named
from agent_torch.settings import values

SECTION = "agent.package_manager"
BLOCK = "agent_torch"
VARIABLE_PREFIX = "AGENT_TORCH_"

# The agent's keys that say where the PyTorch index is, the most used first.
INDEX_KEYS = (
    "extra_index_url_template",
    "rocm_extra_index_url_template",
    "torch_page",
    "torch_url_template_prefix",
    "nightly_extra_index_url_template",
    "nightly_rocm_extra_index_url_template",
    "torch_nightly_page",
)
_CONFIG_VARIABLE_PREFIX = "CLEARML_AGENT__AGENT__PACKAGE_MANAGER__"


class AgentKeyError(InputError):
    """One of the agent's own keys has a value that we cannot use, though the agent may."""


class RawSetting(NamedTuple):
    """A raw value for a field of Settings. ``source`` names the flag, variable or key that holds it."""

    field: str
    value: object
    source: str
    read: values.Reader
    error: type[InputError] = InputError

    @property
    def is_set(self) -> bool:
        return bool(self.value.strip()) if isinstance(self.value, str) else self.value is not None

    def parsed(self) -> Any:
        try:
            return self.read(self.value)
        except ValueError as error:
            shown = repr(self.value)
            # A malformed URL may hold a password where hide_credentials would not look for one.
            shown = f"'****@{shown.rpartition('@')[2]}" if "@" in shown else hide_credentials(shown)
            raise self.error(f"{self.source} cannot be {shown}: {error}") from None


def from_flags(flags: Mapping[str, object]) -> Iterator[RawSetting]:
    for key, value in flags.items():
        if key not in values.KEYS:
            raise _unknown_key(key, "")
        yield RawSetting(key, value, f"--{key.replace('_', '-')}", values.KEYS[key])


def from_variables(environ: Mapping[str, str]) -> Iterator[RawSetting]:
    """Yield ours, and pass over others with the prefix: Kubernetes makes them for a service of that name."""
    for key, read in values.KEYS.items():
        name = VARIABLE_PREFIX + key.upper()
        yield RawSetting(key, environ.get(name), name, read)


def check_variables(environ: Mapping[str, str]) -> None:
    """Raise InputError for a variable that looks like a slip for one of ours."""
    known = {setting.source for setting in from_variables({})}
    for name in sorted(name for name in environ.keys() - known if name.upper().startswith(VARIABLE_PREFIX)):
        if key := _nearest_key(name[len(VARIABLE_PREFIX) :], cutoff=0.8):
            raise InputError(f"unknown variable {name}", f"did you mean {VARIABLE_PREFIX}{key.upper()}?")


def from_block(section: Mapping[str, Any]) -> Iterator[RawSetting]:
    for spelling, value in _block(section).items():
        if (key := _key(spelling)) in values.KEYS:
            yield RawSetting(key, value, f"{SECTION}.{BLOCK}.{key}", values.KEYS[key])


def check_block(section: Mapping[str, Any]) -> None:
    for spelling in _block(section):
        if _key(spelling) not in values.KEYS:
            raise _unknown_key(spelling, f"{SECTION}.{BLOCK}.")


def from_agent(section: Mapping[str, Any], environ: Mapping[str, str]) -> Iterator[RawSetting]:
    """Yield the agent's own keys and variables, where they mean the same as a setting."""

    def key(field: str, name: str, read: values.Reader) -> RawSetting:
        return RawSetting(field, section.get(name), f"{SECTION}.{name}", read, AgentKeyError)

    def variable(field: str, name: str, read: values.Reader) -> RawSetting:
        return RawSetting(field, environ.get(name), name, read, AgentKeyError)

    yield variable("enabled", "CLEARML_AGENT_PACKAGE_PYTORCH_RESOLVE", _resolves)
    yield key("enabled", "pytorch_resolve", _resolves)
    yield key("nightly", "torch_nightly", values.boolean)
    yield key("extra_index_url", "extra_index_url", lambda value: tuple(values.items(value)))
    yield variable("cuda_ceiling", "CLEARML_CUDA_VERSION", values.cuda_version)
    yield variable("cuda_ceiling", "TRAINS_CUDA_VERSION", values.cuda_version)
    if names := [name for name in INDEX_KEYS if section.get(name)]:
        source = ", ".join(f"{SECTION}.{name}" for name in names)
        yield RawSetting("index_url", [section[name] for name in names], source, _index_roots, AgentKeyError)


def package_manager_section(config: Any) -> dict[str, Any]:
    """Find the section in the configuration that an agent has parsed, or in a plain mapping like it."""
    return _mapping(_mapping(config.get("agent", None), "agent").get("package_manager"), SECTION)


def with_config_variables(section: Mapping[str, Any], environ: Mapping[str, str]) -> dict[str, Any]:
    """Change the section as the agent would: ``CLEARML_AGENT__AGENT__PACKAGE_MANAGER__X`` sets the key x."""
    merged = {**section, BLOCK: _block(section)}
    for name in sorted(name for name in environ if name.startswith(_CONFIG_VARIABLE_PREFIX)):
        key, _, inner = name[len(_CONFIG_VARIABLE_PREFIX) :].lower().partition("__")
        if key != BLOCK:
            merged[key] = _unquoted(environ[name])
        elif inner:
            merged[BLOCK][inner] = _unquoted(environ[name])
    return merged


def _key(spelling: str) -> str:
    return spelling.strip().lower().replace("-", "_")


def _unquoted(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _block(section: Mapping[str, Any]) -> dict[str, Any]:
    return _mapping(section.get(BLOCK), f"{SECTION}.{BLOCK}")


def _mapping(block: object, path: str) -> dict[str, Any]:
    """Copy a block to a dict. In the agent's own tree, ``get`` and ``[]`` parse the key and raise on null."""
    if block is None or block == "":
        return {}
    if not isinstance(block, Mapping):
        raise InputError(f"{path} must be a block", f"write {path.rpartition('.')[2]} {{ key: value }}")
    return {name: None if type(value).__name__ == "NoneValue" else value for name, value in block.items()}


def _unknown_key(key: str, place: str) -> InputError:
    nearest = _nearest_key(key, cutoff=0.6)
    hint = f"did you mean {nearest}?" if nearest else f"the keys are {', '.join(values.KEYS)}"
    return InputError(f"unknown setting {place}{key}", hint)


def _nearest_key(spelling: str, cutoff: float) -> str | None:
    import difflib

    return next(iter(difflib.get_close_matches(spelling.lower(), list(values.KEYS), 1, cutoff)), None)


def _resolves(mode: object) -> bool:
    return str(mode).strip().lower() != "none"


def _index_roots(templates: object) -> tuple[str, ...]:
    return values.urls([_index_root(template) for template in values.items(templates)])


def _index_root(template: str) -> str:
    """Cut ``https://mirror/whl/nightly/cu{}/torch_nightly.html`` and the like down to ``.../whl``."""
    scheme, separator, rest = template.partition("://")
    host, slash, path = rest.rstrip("/").partition("/")
    path = re.sub(r"/[^/]*\.html$", "", slash + path)
    parent, _, folder = path.rpartition("/")
    if folder.startswith(("cu{", "rocm{")) or backend_named(folder):
        path = parent
    if "{" in path:
        raise ValueError("expected the back end as the last folder, as in /whl/cu{}/; set index_url instead")
    return scheme + separator + host + re.sub("/nightly$", "", path)
