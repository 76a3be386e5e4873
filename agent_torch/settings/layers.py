"""Where settings come from. Each place yields its entries, and reads none of them yet."""

from __future__ import annotations

import json
from typing import Any, Iterator, Mapping, NamedTuple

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


def from_flags(flags: Mapping[str, object]) -> Iterator[RawSetting]:
    for key, value in flags.items():
        if key not in values.KEYS:
            raise _unknown_key(key, "")
        yield RawSetting(key, value, f"--{key.replace('_', '-')}", values.KEYS[key])


def from_variables(environ: Mapping[str, str]) -> Iterator[RawSetting]:
    """Other names with our prefix are let be: Kubernetes makes such variables for a service of that name."""
    for key, read in values.KEYS.items():
        name = VARIABLE_PREFIX + key.upper()
        yield RawSetting(key, environ.get(name), name, read)


def check_variables(environ: Mapping[str, str]) -> None:
    """Raise InputError for a variable that looks like a slip for one of ours."""
    known = {VARIABLE_PREFIX + key.upper() for key in values.KEYS}
    for name in sorted(name for name in environ if name.upper().startswith(VARIABLE_PREFIX)):
        if name not in known and (key := _nearest_key(name[len(VARIABLE_PREFIX) :], cutoff=0.8)):
            raise InputError(f"unknown variable {name}", f"did you mean {VARIABLE_PREFIX}{key.upper()}?")


def from_block(section: Mapping[str, Any]) -> Iterator[RawSetting]:
    for spelling, value in _mapping(section, BLOCK, f"{SECTION}.{BLOCK}").items():
        key = _key(spelling)
        if key in values.KEYS:
            yield RawSetting(key, value, f"{SECTION}.{BLOCK}.{key}", values.KEYS[key])


def check_block(section: Mapping[str, Any]) -> None:
    for spelling in _mapping(section, BLOCK, f"{SECTION}.{BLOCK}"):
        if _key(spelling) not in values.KEYS:
            raise _unknown_key(spelling, f"{SECTION}.{BLOCK}.")


def from_agent(section: Mapping[str, Any], environ: Mapping[str, str]) -> Iterator[RawSetting]:
    """The agent's own keys and variables, where they mean the same as a setting."""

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
    names = [name for name in INDEX_KEYS if section.get(name)]
    if names:
        source = ", ".join(f"{SECTION}.{name}" for name in names)
        yield RawSetting("index_url", [section[name] for name in names], source, _index_roots, AgentKeyError)


def package_manager_section(config: Mapping[str, Any]) -> dict[str, Any]:
    return _mapping(_mapping(config, "agent", "agent"), "package_manager", SECTION)


def with_config_variables(section: Mapping[str, Any], environ: Mapping[str, str]) -> dict[str, Any]:
    """The section as the agent would see it: ``CLEARML_AGENT__AGENT__PACKAGE_MANAGER__X`` sets the key x."""
    merged = {**section, BLOCK: _mapping(section, BLOCK, f"{SECTION}.{BLOCK}")}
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


def _mapping(parent: Mapping[str, Any], key: str, path: str) -> dict[str, Any]:
    # The agent's config tree is a dict whose `get` and `[]` parse their key and raise on null.
    child = dict(parent.items()).get(key)
    if child is None or child == "":
        return {}
    if not isinstance(child, Mapping):
        raise InputError(f"{path} must be a block", f"write {key} {{ key: value }}")
    return {name: None if type(value).__name__ == "NoneValue" else value for name, value in child.items()}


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
    """``https://mirror/whl`` from ``https://mirror/whl/nightly/cu{}/torch_nightly.html`` and the like."""
    scheme, separator, rest = template.partition("://")
    host, *folders = rest.rstrip("/").split("/")
    if folders and folders[-1].endswith(".html"):
        folders.pop()
    if folders and (folders[-1].startswith(("cu{", "rocm{")) or backend_named(folders[-1])):
        folders.pop()
    if folders and folders[-1] == "nightly":
        folders.pop()
    if any("{" in folder for folder in folders):
        raise ValueError("expected the back end as the last folder, as in /whl/cu{}/; set index_url instead")
    return "/".join([scheme + separator + host, *folders])
