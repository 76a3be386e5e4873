"""The hooks of the daemon, which takes tasks and builds nothing."""

from __future__ import annotations

import math
from typing import Any

from agent_torch.plugin.hooks import WORKER, Call, Group, Point, State, attributes
from agent_torch.plugin.log import say

_MONITOR = "helper.resource_monitor.ResourceMonitor"
# The status of an agent's process whose build has failed.
_FAILED = 1


def start_daemon(state: State, call: Call) -> Any:
    """The same method also stops a daemon, and tells its status."""
    options = call["kwargs"]
    if options.get("stop", False) is not False or options.get("status"):
        return call.proceed()
    from agent_torch.plugin.daemon_start import start
    from agent_torch.plugin.profile import Undescribed

    in_containers = any(option not in (False, None) for option in (call["docker"], options.get("podman")))
    try:
        state.daemon = start(call["self"], in_containers=in_containers, docker_option=call["docker"] or ())
        state.is_daemon_off = state.daemon is None
    except Undescribed as cause:
        say(f"this daemon takes any task, and does not say what it is: {cause}")
    return call.proceed()


def allot_gpus(state: State, call: Call) -> Any:
    """With dynamic GPUs, each queue has the least and the most GPUs that a task gets."""
    parsed = call.proceed()
    if state.daemon and parsed[0]:
        state.daemon.allot_gpus({queue: math.ceil(least) for queue, (least, _) in parsed[0]})
    return parsed


def send_report(state: State, call: Call) -> Any:
    """The server keeps only the tags of a worker's last report."""
    if not state.daemon:
        return call.proceed()
    monitor = call["self"]
    monitor._worker_tags = state.daemon.tags(monitor._worker_tags or ())
    return state.daemon.report(call.proceed)


def note_activity(state: State, call: Call) -> Any:
    """The agent reads its queues' tags and its own properties before each round of polls."""
    queues, properties = call.proceed()
    if state.daemon:
        is_active = call["self"].should_be_currently_active
        state.daemon.resting = frozenset(
            queue for queue in queues if not is_active(queues[queue], properties)
        )
    return queues, properties


def next_task(state: State, call: Call) -> Any:
    if not state.daemon:
        return call.proceed()
    return state.daemon.next_task(call["queue"], bool(call["get_task_info"]), call.proceed)


def end_task(state: State, call: Call) -> Any:
    """Runs in the daemon, which would overwrite any status that the task's process has set."""
    agent = call["self"]
    # The agent between such a daemon and its task exits with 0 in any case.
    has_failed = call["exit_code"] == _FAILED or bool(state.daemon and agent._services_mode)
    if not has_failed or state.is_daemon_off:
        return call.proceed()
    from agent_torch.plugin.daemon import conclude
    from agent_torch.plugin.outcome import is_follower

    if is_follower(agent) or not conclude(agent, call["task_id"], call["session"], state.daemon):
        return call.proceed()
    return None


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
