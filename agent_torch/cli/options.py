"""Options that several commands share."""

from __future__ import annotations

import argparse

from agent_torch.model.settings import Settings
from agent_torch.settings import load_settings

_SETTING_FLAGS = ("worker", "backend", "index_url", "offline", "nearest", "strict", "as_of")


def add_config_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="read settings from this clearml.conf")


def add_lookup_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--index-url",
        metavar="URL",
        action="append",
        help="the PyTorch index or its mirror; repeat it for several, in order",
    )
    parser.add_argument("--offline", action="store_true", help="use only the cache and the static table")
    add_config_option(parser)


def add_choice_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--nearest", action="store_true", help="move a pin that cannot run to the nearest that can"
    )
    parser.add_argument(
        "--as-of",
        metavar="auto|now|DATE",
        help="the day whose releases fill what the list leaves open (default: auto, the record's own)",
    )
    parser.add_argument("--strict", action="store_true", help="fail on any warning")


def add_worker_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--worker",
        metavar="FILE|NAME",
        help="a worker description, or a name such as t4, h100 or mac (default: this machine)",
    )
    parser.add_argument("--backend", metavar="NAME", help="force a back end: cpu, cu126, rocm6.4, xpu, ...")


def add_fleet_option(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    parser.add_argument(
        "--fleet",
        metavar="server|FILE|NAMES",
        required=default is None,
        default=default,
        help="the server's live workers, a fleet file, or names such as t4,h100"
        + f" (default: {default})" * bool(default),
    )


def add_check_option(parser: argparse.ArgumentParser, *, default: bool = False) -> None:
    parser.add_argument(
        "--check",
        action="store_true",
        default=default,
        help="resolve the whole list by metadata, and refuse what cannot install" + " (default)" * default,
    )
    if default:
        parser.add_argument(
            "--no-check", dest="check", action="store_false", help="judge the torch stack alone"
        )


def setting_flags(args: argparse.Namespace) -> dict[str, object]:
    return {key: getattr(args, key) for key in _SETTING_FLAGS if getattr(args, key, None)}


def settings_from(args: argparse.Namespace) -> Settings:
    return load_settings(setting_flags(args), config_file=getattr(args, "config", None))
