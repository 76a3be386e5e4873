"""``agent-torch xla install``."""

from __future__ import annotations

import argparse

from agent_torch.cli.install import add_install_options, carry_out
from agent_torch.cli.options import settings_from
from agent_torch.cli.output import report
from agent_torch.environment.distributions import installed_packages
from agent_torch.install.installer import installer_for
from agent_torch.install.session import InstallSession
from agent_torch.install.xla_command import plan_runtime, settings_for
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
    with InstallSession(installer, worker_for(settings, installer.python), settings, report) as session:
        plan_runtime(session)
        carry_out(session, settings, as_json=args.json)
    return 0
