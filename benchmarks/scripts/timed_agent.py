"""The agent's own command, with a stopwatch: timed_agent.py plugin|stock REPORT ARGUMENT...

plugin: times every hook of a whole build, less the agent's own methods that the hooks call.
stock: times the agent's substitution step, and stops there.
"""

import contextlib
import functools
import importlib
import json
import os
import sys
import time

import clearml_agent.commands.worker  # noqa: F401 (brings in the plugin, through the .pth)
from clearml_agent.__main__ import main
from clearml_agent.helper.package.requirements import RequirementsManager

from agent_torch.plugin.hooks import Call

mode, report_path = sys.argv.pop(1), sys.argv.pop(1)
# Seconds by owner. The innermost owner is the one whose time runs.
seconds = dict.fromkeys(("agent", "step", "rewrite", "interpreter", "imports"), 0.0)
owners = ["agent"]
last_change = time.perf_counter()


@contextlib.contextmanager
def charged_to(owner):
    charge()
    owners.append(owner)
    try:
        yield
    finally:
        charge()
        owners.pop()


def charge():
    global last_change
    now = time.perf_counter()
    seconds[owners[-1]] += now - last_change
    last_change = now


def report():
    with open(report_path, "w") as file:
        json.dump(seconds, file)


def time_the_hooks():
    with charged_to("imports"):
        from agent_torch.environment import interpreter
        from agent_torch.install.steps import Install
        from agent_torch.lock.resolver import Resolver
        from agent_torch.plan import pipeline
        from agent_torch.plugin import patches

    def timed(method):
        @functools.wraps(method)
        def hook(*args, **kwargs):
            with charged_to("step"):
                result = method(*args, **kwargs)
            # The agent ends by replacing its process with the task's.
            report()
            return result

        return hook

    def load(name, *args):
        with charged_to("imports") if owners[-1] != "agent" else contextlib.nullcontext():
            return find_and_load(name, *args)

    # Two groups may patch one method.
    hooked = {point[:2]: point for group in patches.GROUPS for point in group.points if point.hook}
    for point in hooked.values():
        owner = point.find_owner()
        member = vars(owner)[point.member]
        is_wrapped = isinstance(member, (classmethod, staticmethod))
        setattr(owner, point.member, type(member)(timed(member.__func__)) if is_wrapped else timed(member))
    Call.proceed = charged_to("agent")(Call.proceed)
    pipeline.plan_for = charged_to("rewrite")(pipeline.plan_for)
    # These are the installer's work, which benchmarks.builds measures.
    Install.apply = charged_to("agent")(Install.apply)
    Resolver._compile = charged_to("agent")(Resolver._compile)
    interpreter._ask = charged_to("interpreter")(interpreter._ask)
    # The function that the interpreter calls for each module that is not loaded yet.
    find_and_load = importlib._bootstrap._find_and_load
    importlib._bootstrap._find_and_load = load


def time_the_substitution():
    replace = RequirementsManager.replace

    def timed(*args, **kwargs):
        with charged_to("step"):
            print(replace(*args, **kwargs), flush=True)
        report()
        os._exit(0)

    RequirementsManager.replace = timed


time_the_hooks() if mode == "plugin" else time_the_substitution()
sys.exit(main())
