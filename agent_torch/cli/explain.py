"""``--explain``: each build that lost, whether another won or the request was refused."""

from __future__ import annotations

import argparse
import contextlib
from typing import Iterator, Sequence

from agent_torch.cli.output import report
from agent_torch.model.errors import NoBuildError
from agent_torch.model.plan import Plan, Rejection
from agent_torch.model.summary import explanation


def add_explain_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--explain", action="store_true", help="show each build that lost, and why")


@contextlib.contextmanager
def explaining_a_refusal(args: argparse.Namespace) -> Iterator[None]:
    try:
        yield
    except NoBuildError as refusal:
        _show(args, refusal.rejected)
        raise


def explain(args: argparse.Namespace, plan: Plan) -> None:
    _show(args, plan.choice.rejected if plan.choice else ())


def _show(args: argparse.Namespace, rejected: Sequence[Rejection]) -> None:
    if args.explain and rejected:
        report("\n".join(explanation(rejected)))
