"""``agent-torch xla install``."""

from __future__ import annotations

import argparse

from agent_torch.cli.install import add_install_options, carry_out
from agent_torch.cli.options import settings_from
from agent_torch.cli.output import report
from agent_torch.environment.distributions import installed_packages
from agent_torch.environment.installer import installer_for
from agent_torch.install.steps import Install
from agent_torch.install.xla_command import lock_runtime, settings_for
from agent_torch.worker import worker_for


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    summary = "install the runtime for the torch that is there already"
    install = actions.add_parser(
        "install", help=summary, description=f"{summary.capitalize()}.", allow_abbrev=False
    )
    add_install_options(install)
    install.add_argument("--strict", action="store_true", help="fail on any warning")


def run(args: argparse.Namespace) -> int:
    installer = installer_for(args.python)
    settings = settings_for(installed_packages(installer.python), installer.python, settings_from(args))
    with Install(installer, worker_for(settings, installer.python), settings, report) as install:
        carry_out(install, lock_runtime(install), settings, as_json=args.json)
    return 0
