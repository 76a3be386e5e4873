"""``agent-torch status``: is the plugin active, for which agent, with which settings and from where."""

from __future__ import annotations

import argparse
import os
import sys
from typing import Any, Iterator, Mapping

import attrs

from agent_torch import __version__
from agent_torch.cli.options import add_config_option
from agent_torch.cli.output import emit, emit_json
from agent_torch.model.credentials import hide_credentials
from agent_torch.model.settings import Settings
from agent_torch.model.versions import dotted
from agent_torch.plugin import activation
from agent_torch.plugin.hooks import AGENTS_HINT
from agent_torch.settings import load_settings
from agent_torch.settings.load import agent_config_files, read_agent_config
from agent_torch.settings.values import KEYS

STATUS_FORMAT = 1


def configure(parser: argparse.ArgumentParser) -> None:
    add_config_option(parser)
    parser.add_argument(
        "--check", action="store_true", help="also try the driver, the index and the files, as a probe"
    )
    parser.add_argument("--json", action="store_true", help="print the status as JSON")


def run(args: argparse.Namespace) -> int:
    config_file = next(reversed(agent_config_files(args.config, os.environ)), None)
    config = read_agent_config(args.config)
    settings = load_settings(agent_config=config)
    reason, hint = activation.why_inactive() or _switched_off(settings) or (None, None)
    checks = _checks(settings, config) if args.check else []
    hooks_off = [] if reason else activation.groups_off()
    facts = {
        "format": STATUS_FORMAT,
        "active": reason is None,
        "reason": reason,
        "hint": hint,
        "hooks_off": hooks_off,
        "version": __version__,
        "agent": activation.agent_version(),
        "python": sys.executable,
        "config": config_file,
        "settings": dict(_described(settings)),
        **({"checks": checks} if args.check else {}),
    }
    if args.json:
        emit_json(facts)
    else:
        emit("".join(f"{line}\n" for line in _lines(facts)))
    return 1 if reason or not all(check["ok"] for check in checks) else 0


def _checks(settings: Settings, config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    from agent_torch.cli.readiness import containers, readiness

    results = readiness(settings, cpu_only=bool(config["agent"].get("cpu_only")))
    return [result._asdict() for result in (*results, containers(config["agent"]))]


def _switched_off(settings: Settings) -> tuple[str, str] | None:
    if settings.enabled:
        return None
    return f"it is switched off by {settings.sources['enabled']}", "remove that setting"


def _described(settings: Settings) -> Iterator[tuple[str, Mapping[str, Any]]]:
    values = attrs.asdict(settings, recurse=False)
    sources = values.pop("sources")
    del values["for_web_ui"], values["is_day_inferred"]
    values["backend"] = str(settings.backend or "auto")
    values["cuda_ceiling"] = dotted(settings.cuda_ceiling) if settings.cuda_ceiling else None
    for key, value in values.items():
        yield key, {"value": _without_credentials(value), "source": sources.get(key, "default")}


def _without_credentials(value: object) -> object:
    if isinstance(value, (list, tuple)):
        return [_without_credentials(item) for item in value]
    return hide_credentials(value) if isinstance(value, str) else value


def _lines(facts: Mapping[str, Any]) -> Iterator[str]:
    if facts["active"]:
        yield f"agent-torch {facts['version']} is active"
    else:
        yield f"agent-torch {facts['version']} is not active: {facts['reason']}"
        yield f"hint: {facts['hint']}"
    for group in facts["hooks_off"]:
        yield f"warning: the hooks for {group['group']} are off, so {group['loss']}: {group['reason']}"
    if facts["hooks_off"]:
        yield f"hint: {AGENTS_HINT}"
    yield f"agent:  clearml-agent {facts['agent']}" if facts["agent"] else "agent:  none"
    yield f"python: {facts['python']}"
    yield f"config: {facts['config'] or 'none'}"
    yield ""
    for key, setting in facts["settings"].items():
        source = "" if setting["source"] == "default" else f"  (from {setting['source']})"
        # The others are the agent's own, and no keys of our block.
        if key in KEYS or source:
            yield f"{key:<18} {_shown(key, setting['value'])}{source}"
    if "checks" in facts:
        yield ""
    for check in facts.get("checks", ()):
        yield f"{'ok' if check['ok'] else 'FAILED':<7} {check['check']:<10} {check['message']}"
        if check["hint"]:
            yield f"{'':19}hint: {check['hint']}"


def _shown(key: str, value: object) -> str:
    """Spell a value as a configuration file would."""
    if value is None:
        return "never" if key == "degrade_after" else "none"
    if isinstance(value, list):
        return " ".join(value) or "none"
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.15g}" if isinstance(value, float) else str(value)
