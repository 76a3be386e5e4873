"""The hooks of the daemon, which takes tasks and builds nothing."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from agent_torch.plugin import hooks
from agent_torch.plugin.hooks import WORKER, Call, Group, Point, State, attributes, with_daemon
from agent_torch.plugin.log import say

if TYPE_CHECKING:
    from agent_torch.plugin.daemon import Daemon

_MONITOR = "helper.resource_monitor.ResourceMonitor"
# The status of an agent's process whose build has failed.
_FAILED = 1


def start_daemon(state: State, call: Call) -> Any:
    if not hooks.starts_daemon(call):
        return call.proceed()
    from agent_torch.plugin.daemon_start import Undescribed, start

    try:
        state.daemon = start(call["self"], hooks.uses_containers(call), docker_option=call["docker"] or ())
        state.is_daemon_off = state.daemon is None
    except Undescribed as cause:
        say(f"this daemon takes any task, and does not say what it is: {cause}")
    return call.proceed()


@with_daemon
def allot_gpus(daemon: Daemon, call: Call) -> Any:
    """Note the fewest GPUs that a task of each queue gets, where they are dynamic."""
    parsed = call.proceed()
    if parsed[0]:
        daemon.allot_gpus({queue: math.ceil(least) for queue, (least, _) in parsed[0]})
    return parsed


@with_daemon
def send_report(daemon: Daemon, call: Call) -> Any:
    """Renew our tags. The server keeps only those of a worker's last report."""
    monitor = call["self"]
    monitor._worker_tags = daemon.tags(monitor._worker_tags or ())
    return daemon.report(call.proceed)


@with_daemon
def note_activity(daemon: Daemon, call: Call) -> Any:
    """Note the queues that rest. The agent reads their tags and its properties before each round of polls."""
    queues, properties = call.proceed()
    is_active = call["self"].should_be_currently_active
    daemon.resting = frozenset(queue for queue in queues if not is_active(queues[queue], properties))
    return queues, properties


@with_daemon
def next_task(daemon: Daemon, call: Call) -> Any:
    return daemon.next_task(call["queue"], bool(call["get_task_info"]), call.proceed)


def end_task(state: State, call: Call) -> Any:
    """Pass on or fail a refused task. The daemon would overwrite a status that the task's process had set."""
    agent = call["self"]
    # The agent between a daemon in services mode and its task exits with 0 in any case.
    may_have_failed = call["exit_code"] == _FAILED or (state.daemon and agent._services_mode)
    if state.is_daemon_off or not may_have_failed:
        return call.proceed()
    from agent_torch.plugin.daemon import conclude

    return None if conclude(agent, call["task_id"], call["session"], state.daemon) else call.proceed()


ROUTING = Group(
    "routing",
    "the daemon takes tasks as the stock agent does",
    (
        Point(WORKER, "daemon", ("self", "docker", "kwargs"), start_daemon),
        Point(WORKER, "_parse_dynamic_gpus", (), allot_gpus),
        Point(_MONITOR, "send_report", ("self",), send_report),
        Point(WORKER, "get_worker_properties", ("self",), note_activity),
        Point("commands.worker", "get_next_task", ("queue", "get_task_info"), next_task),
        Point(
            WORKER, "handle_task_process_termination", ("self", "task_id", "exit_code", "session"), end_task
        ),
        Point(WORKER, "should_be_currently_active", ("current_queue", "runtime_properties")),
        Point(WORKER, "send_logs", ("session",)),
        Point(_MONITOR, "_worker_tags"),
        *attributes(
            WORKER, "_machine_update_interval", "_task_logging_pass_control_message", "_services_mode"
        ),
        *attributes(WORKER, "monitor", "worker_id", "poetry", "uv", "is_conda"),
        Point(WORKER, "_get_node_rank"),
        *attributes("definitions", "ENV_CUSTOM_BUILD_SCRIPT", "ENV_AGENT_SKIP_PYTHON_ENV_INSTALL"),
        Point("definitions", "ENV_DOCKER_HOST_MOUNT"),
    ),
)
