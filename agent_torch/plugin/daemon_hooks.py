"""The hooks of the daemon, which takes tasks and builds nothing."""

from __future__ import annotations

from typing import Any

from agent_torch.plugin.hooks import WORKER, Call, Group, Point, State

# The status of an agent's process whose build has failed.
_FAILED = 1


def start_daemon(state: State, call: Call) -> Any:
    """The same method also stops a daemon, and tells its status."""
    options = call["kwargs"]
    if options.get("stop", False) is False and not options.get("status"):
        from agent_torch.plugin.daemon import start

        in_containers = any(each not in (False, None) for each in (call["docker"], options.get("podman")))
        state.daemon = start(call["self"], in_containers=in_containers)
        state.is_daemon_off = state.daemon is None
    return call.proceed()


def send_report(state: State, call: Call) -> Any:
    """The server keeps only the tags of a worker's last report."""
    if state.daemon:
        monitor = call["self"]
        monitor._worker_tags = state.daemon.tags(monitor._worker_tags or ())
    return call.proceed()


def next_task(state: State, call: Call) -> Any:
    if not state.daemon:
        return call.proceed()
    return state.daemon.next_task(call["queue"], bool(call["get_task_info"]), call.proceed)


def end_task(state: State, call: Call) -> Any:
    """Runs in the daemon, which would overwrite any status that the task's process has set."""
    agent = call["self"]
    # Of a task that runs on several nodes, only the first sets the status.
    is_follower = hasattr(agent, "_get_node_rank") and agent._get_node_rank()
    if call["exit_code"] != _FAILED or is_follower or state.is_daemon_off:
        return call.proceed()
    from agent_torch.plugin.refusals import conclude

    hand_back = state.daemon.hand_back if state.daemon else None
    return None if conclude(agent, call["task_id"], call["session"], hand_back) else call.proceed()


ROUTING = Group(
    "routing",
    "the daemon takes tasks as the stock agent does",
    (
        Point(WORKER, "daemon", ("self", "docker", "kwargs"), start_daemon),
        Point("helper.resource_monitor.ResourceMonitor", "send_report", ("self",), send_report),
        Point("commands.worker", "get_next_task", ("queue", "get_task_info"), next_task),
        Point(
            WORKER, "handle_task_process_termination", ("self", "task_id", "exit_code", "session"), end_task
        ),
    ),
)
