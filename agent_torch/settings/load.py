"""Merging the layers: for each field, the strongest place that sets it wins."""

from __future__ import annotations

import itertools
import os
from typing import Any, Iterator, Mapping

from agent_torch.model.settings import Settings
from agent_torch.settings import layers, values


def load_settings(
    flags: Mapping[str, object] | None = None,
    config_file: str | None = None,
    agent_config: Any = None,
    environ: Mapping[str, str] | None = None,
) -> Settings:
    """Strongest first: flags, ``AGENT_TORCH_<KEY>``, our block, the agent's own keys, defaults.

    config_file: a clearml.conf to read.
    agent_config: the configuration that a running agent has parsed, or a plain mapping like it.
    """
    environ = os.environ if environ is None else environ
    if agent_config is not None:
        section = layers.package_manager_section(agent_config)
    else:
        section = layers.package_manager_section(_read(config_file) if config_file else {})
        section = layers.with_config_variables(section, environ)
    layers.check_block(section)
    strongest: dict[str, layers.RawSetting] = {}
    for setting in _given(flags or {}, section, environ):
        strongest.setdefault(setting.field, setting)
    fields = {field: setting.parsed() for field, setting in strongest.items()}
    defaults = Settings()
    sources = {name: strongest[name].source for name in fields if fields[name] != getattr(defaults, name)}
    fields.setdefault("cache_dir", values.path(defaults.cache_dir))
    return Settings(**fields, sources=sources)


def is_enabled(agent_config: Any, environ: Mapping[str, str]) -> bool:
    """Read the ``enabled`` setting alone: the off switch has to work whatever else is wrong."""
    given = _given({}, layers.package_manager_section(agent_config), environ)
    return next((setting.parsed() for setting in given if setting.field == "enabled"), True)


def _given(
    flags: Mapping[str, object], section: Mapping[str, Any], environ: Mapping[str, str]
) -> Iterator[layers.RawSetting]:
    """Yield what is set, the strongest first. A layer is looked at only when it is reached."""
    settings = itertools.chain(
        layers.from_flags(flags),
        layers.from_variables(environ),
        layers.from_block(section),
        layers.from_agent(section, environ),
    )
    return (setting for setting in settings if setting.is_set)


def _read(config_file: str) -> Mapping[str, Any]:
    from agent_torch.settings.hocon import read_hocon

    return read_hocon(os.path.expanduser(config_file))


def read_agent_config(named: str | None) -> Mapping[str, Any]:
    """Read all of the configuration that an agent started here would read."""
    config: dict[str, Any] = {}
    for file in agent_config_files(named, os.environ):
        config = _merged(config, _read(file))
    section = layers.with_config_variables(layers.package_manager_section(config), os.environ)
    return {**config, "agent": {**(config.get("agent") or {}), "package_manager": section}}


def _merged(earlier: Any, later: Any) -> Any:
    if isinstance(earlier, Mapping) and isinstance(later, Mapping):
        return {**earlier, **{key: _merged(earlier.get(key), value) for key, value in later.items()}}
    return later


def agent_config_files(named: str | None, environ: Mapping[str, str]) -> list[str]:
    """List the named file, else the one that a variable names, else the usual ones. A later one overrules."""
    if named := named or environ.get("CLEARML_CONFIG_FILE") or environ.get("TRAINS_CONFIG_FILE"):
        return [os.path.expanduser(os.path.expandvars(named))]
    return list(filter(os.path.isfile, map(os.path.expanduser, ("~/trains.conf", "~/clearml.conf"))))
