"""``agent-torch table``: show or refresh the static wheel table."""

from __future__ import annotations

import argparse
import functools
from datetime import date
from pathlib import Path
from typing import Any

import attrs
from packaging.version import Version

from agent_torch.cli.options import add_config_option, settings_from
from agent_torch.cli.output import emit, emit_json, report
from agent_torch.index.table import TABLE_FORMAT, Table
from agent_torch.model.errors import InputError
from agent_torch.model.files import local_path
from agent_torch.model.settings import Settings
from agent_torch.model.versions import backend_named
from agent_torch.model.wheel import Installed


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    show = actions.add_parser("show", help="print the table's date and coverage", allow_abbrev=False)
    show.add_argument("file", nargs="?", help="a table (default: the one in use)")
    show.add_argument("--json", action="store_true", help="print JSON")
    add_config_option(show)
    show.set_defaults(action=_show)

    build = actions.add_parser("build", help="merge what an index lists into a table", allow_abbrev=False)
    build.add_argument(
        "-o", "--output", metavar="FILE", help="the table to write (default: the `table` setting)"
    )
    build.add_argument(
        "--index-url", metavar="URL", action="append", help="the PyTorch index or its mirror; may be repeated"
    )
    add_config_option(build)
    build.set_defaults(action=_build)


def run(args: argparse.Namespace) -> int:
    args.action(args)
    return 0


def _build(args: argparse.Namespace) -> None:
    from agent_torch.index.table_build import build_table

    settings = settings_from(args)
    output = args.output or settings.table
    if not output:
        raise InputError("there is no table to write", "give -o FILE, then point the `table` setting at it")
    if settings.offline and any(not local_path(url) for url in settings.index_url):
        raise InputError("a table cannot be built from a server offline", "set AGENT_TORCH_OFFLINE=false")
    build_table(settings, Path(output).expanduser(), report, functools.partial(_day_of, settings))


def _day_of(settings: Settings, torch: Version) -> date | None:
    """Ask the package index when a torch came out. PyTorch's own does not tell."""
    from agent_torch.facts.releases import releases
    from agent_torch.lock.check import upload_days
    from agent_torch.worker.description import load_worker

    # Any wheel will do, and the newest Python is the last that torch drops.
    minor = max(int(abi[3:].rstrip("mut")) for abi in releases()[max(releases())].abis)
    worker = attrs.evolve(load_worker("cpu"), python=f"3.{minor}")
    return upload_days(worker, settings, [Installed(name="torch", version=torch)]).get("torch")


def _show(args: argparse.Namespace) -> None:
    table = Table(args.file or settings_from(args).table)
    projects = {project: coverage for project in table.projects if (coverage := _coverage(table, project))}
    if args.json:
        emit_json(
            {"format": TABLE_FORMAT, "path": str(table.path), "date": str(table.date), "projects": projects}
        )
        return
    age = " (over a year old; refresh it with `agent-torch table build`)" if table.is_old else ""
    lines = [f"table: {table.path}", f"date: {table.date}{age}", ""]
    lines.append(f"{'project':22} {'wheels':>6} {'hashed':>6}  releases")
    for project, coverage in projects.items():
        releases = f"{coverage['oldest']} to {coverage['newest']}"
        lines.append(f"{project:22} {coverage['wheels']:6} {coverage['hashed']:6}  {releases}")
    if "torch" in projects:
        lines += ["", f"torch's back ends: {' '.join(projects['torch']['backends'])}"]
    emit("\n".join([*lines, ""]))


def _coverage(table: Table, project: str) -> dict[str, Any]:
    rows, versions = table.rows(project), sorted(map(Version, table.releases(project)))
    if not versions:
        return {}
    backends = {backend for path in rows if (backend := backend_named(path.rpartition("/")[0]))}
    return {
        "wheels": len(rows),
        "hashed": sum(map(bool, rows.values())),
        "oldest": str(versions[0]),
        "newest": str(versions[-1]),
        "backends": [str(backend) for backend in sorted(backends)],
    }
