"""The hooks that bring the plugin into a task's container or pod."""

from __future__ import annotations

import base64
import functools
import importlib.util
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterable, NamedTuple

from agent_torch.model.errors import AgentTorchError
from agent_torch.model.findings import Code, Finding
from agent_torch.plugin import adapter, hooks
from agent_torch.plugin.hooks import AGENTS_HINT, WORKER, Call, Group, Point, State, attributes
from agent_torch.plugin.log import explained, optional, prefixed, say

if TYPE_CHECKING:
    from agent_torch.model.settings import Settings
    from agent_torch.plugin.container_host import ContainerHost

# How every start-up script of the agent's starts the agent, and how docker's command ends.
_AGENT = "-m clearml_agent "
_IMAGE_AND_SCRIPT = 4
_POD_FOLDER = "agent_torch_folder"
# The bootstrap's script runs our line in its own shell, and then this: exec PYTHON -u -m clearml_agent ARGS.
_UNDER_BOOTSTRAP = (
    'exec() {{ if [ "$4" = clearml_agent ]; then set -- "$1" -u {launcher} "${{@:5}}"; fi; '
    'builtin exec "$@"; }} ; '
)


class Absence(NamedTuple):
    """Why containers run without the plugin, and the way out."""

    cause: str
    hint: str

    @property
    def finding(self) -> Finding:
        return Code.PLUGIN_ABSENT.warning(f"not loaded in containers: {self.cause}\nhint: {self.hint}")


_UNKNOWN_SCRIPT = Absence(
    "their start-up script does not run `-m clearml_agent`", "use the agent's own script, or put it in yours"
)


def why_absent(agent: Any) -> Absence | None:
    """Tell why the containers of this daemon or glue will not load the plugin. None if they will."""
    settings = _settings_of(agent)
    if settings is None:
        return None
    if absence := misfit_agent():
        return absence
    if adapter.is_glue(agent):
        return _why_absent_from_pods(agent, settings)
    if absence := compiled_bootstrap(adapter.agent_key(agent, "bootstrap.use_bootstrap")):
        return absence
    try:
        _host_for(settings).prepare()
    except OSError as error:
        return Absence(f"cannot write {error.filename}: {error.strerror}", "set cache_dir")
    except AgentTorchError as error:
        return Absence(error.message, " ".join(error.hints))
    return None


def misfit_agent() -> Absence | None:
    """Find an agent that these hooks do not fit."""
    misfit = CONTAINERS.misfit()
    return Absence(misfit, AGENTS_HINT) if misfit else None


def compiled_bootstrap(use_bootstrap: object) -> Absence | None:
    """Find a bootstrap that starts a compiled agent. Its other script starts Python, and takes the plugin."""
    spec = importlib.util.find_spec("clearml_agent_bootstrap") if use_bootstrap else None
    if spec is None or spec.origin is None:
        return None
    script = Path(spec.origin).parent / "data" / "bootstrap.sh"
    if script.is_file() and _AGENT.encode() in script.read_bytes():
        return None
    return Absence(
        "clearml-agent-bootstrap starts a compiled agent, which loads no plugin",
        "set agent.bootstrap.use_bootstrap: false, or uninstall clearml-agent-bootstrap",
    )


def start_daemon(state: State, call: Call) -> Any:
    """Warn of containers that will lack the plugin, and give the glue its script for pods."""
    agent = call["self"]
    has_containers = hooks.uses_containers(call) or adapter.is_glue(agent)
    settings = _settings_of(agent) if has_containers and hooks.starts_daemon(call) else None
    if settings is None:
        return call.proceed()
    if absence := why_absent(agent):
        say(absence.finding)
    if script := _script_of(agent):
        agent.container_bash_script = _pod_script(script, settings)
    return call.proceed()


def docker_command(state: State, call: Call) -> Any:
    """Mount the plugin and the store, and start the container's agent through our launcher."""
    agent = call["self"]
    settings = _settings_of(agent)
    if settings is None:
        return call.proceed()
    if absence := why_absent(agent):
        return _without_plugin(call, call.proceed(), absence, settings)
    from agent_torch.plugin.container_host import LAUNCHER_INSIDE
    from agent_torch.settings.layers import BLOCK, SECTION

    host = _host_for(settings)
    with explained():
        call["temp_config"].put(f"{SECTION}.{BLOCK}", host.block_for(adapter.config_of(agent)))
    launcher = _launcher(LAUNCHER_INSIDE, settings)
    if getattr(agent, "_bootstrap", False):
        script = "".join(f"{line} ; " for line in _lines(agent._extra_shell_script))
        script += _UNDER_BOOTSTRAP.format(launcher=launcher)
        command = call.proceed(kwargs={**call["kwargs"], "extra_shell_script": script})
    else:
        command = call.proceed()
        if not command[-1].endswith(_AGENT):
            return _without_plugin(call, command, _UNKNOWN_SCRIPT, settings)
        command[-1] = f"{command[-1][: -len(_AGENT)]}{launcher} "
    host.take_in()
    mounts = host.mounts(Path(agent.temp_config_path))
    return [*command[:-_IMAGE_AND_SCRIPT], *mounts, *command[-_IMAGE_AND_SCRIPT:]]


def _without_plugin(call: Call, command: list[str], absence: Absence, settings: Settings) -> list[str]:
    """Tell the task that its container runs the stock agent, or have that fail if the settings say so."""
    from agent_torch.plugin.outcome import publish_build

    agent, task_id = call["self"], call["kwargs"].get("env_task_id")
    say(absence.finding)
    if task_id:
        with optional("write to the task's log"):
            agent.send_logs(task_id, [prefixed(str(absence.finding)) + "\n"], level="WARNING")
        publish_build(agent, task_id, settings.mode, [Code.PLUGIN_ABSENT])
    if not _is_required(settings):
        return command
    if not task_id:
        raise SystemExit(prefixed("error: the settings forbid a container without the plugin"))
    # The daemon appends the agent's arguments, and fails the task as it would any other.
    return [*command[:-1], "false "]


def _why_absent_from_pods(glue: Any, settings: Settings) -> Absence | None:
    if not any(_AGENT in line or _POD_FOLDER in line for line in _script_of(glue)):
        return _UNKNOWN_SCRIPT
    if not settings.pod_package:
        return Absence("pods have it only if their image does", "set pod_package")
    return None


def _pod_script(lines: list[str], settings: Settings) -> list[str]:
    """Have a pod install the plugin beside our launcher, which is all that the glue can hand it."""
    source = (Path(__file__).parent / "scripts" / "launch.py").read_bytes()
    steps = [f"{_POD_FOLDER}=$(mktemp -d)", f"{_echo(source)} > ${_POD_FOLDER}/launch.py"]
    if settings.worker and os.path.isfile(settings.worker):
        steps.append(f"{_echo(Path(settings.worker).read_bytes())} > ${_POD_FOLDER}/worker.json")
        steps.append(f"export AGENT_TORCH_WORKER=${_POD_FOLDER}/worker.json")
    if settings.pod_package:
        options = f"--quiet --no-compile --target ${_POD_FOLDER}/plugin"
        steps.append(f'$LOCAL_PYTHON -m pip install {options} "$({_echo(settings.pod_package.encode())})"')
    launcher = _launcher(f"${_POD_FOLDER}/launch.py", settings)
    script = []
    for line in "\n".join(lines).splitlines():
        script += [*steps, line.replace(_AGENT, f"{launcher} ")] if _AGENT in line else [line]
    return script


def _echo(data: bytes) -> str:
    """Spell a command that prints the data, which neither the glue's formatting nor the shell may read."""
    return f"echo {base64.b64encode(data).decode()} | base64 --decode"


def _script_of(glue: Any) -> list[str]:
    """Return the lines with which the glue starts a pod. Any other agent has none."""
    return _lines(getattr(glue, "container_bash_script", None))


def _lines(script: str | Iterable[str] | None) -> list[str]:
    if not script:
        return []
    return [script] if isinstance(script, str) else list(script)


def _launcher(path: str, settings: Settings) -> str:
    return f"{path} --required" if _is_required(settings) else path


def _is_required(settings: Settings) -> bool:
    """Tell whether ``strict`` or ``fail_on`` forbids a task to run without the plugin."""
    return settings.mode == "apply" and (settings.strict or Code.PLUGIN_ABSENT in settings.fail_on)


@explained()
def _settings_of(agent: Any) -> Settings | None:
    """Load the settings. None if the plugin is off, or a key of the agent's is beyond it, as others say."""
    from agent_torch.settings import AgentKeyError, is_enabled, load_settings

    config = adapter.config_of(agent)
    try:
        return load_settings(agent_config=config) if is_enabled(config, os.environ) else None
    except AgentKeyError:
        return None


@functools.lru_cache(maxsize=None)
def _host_for(settings: Settings) -> ContainerHost:
    from agent_torch.plugin.container_host import ContainerHost

    return ContainerHost(settings, adapter.host_mount())


CONTAINERS = Group(
    "containers",
    "containers run the stock agent",
    (
        Point(WORKER, "daemon", ("self", "docker", "kwargs"), start_daemon),
        Point(WORKER, "_get_docker_config_cmd", ("self", "temp_config", "kwargs"), docker_command),
        Point(WORKER, "_get_docker_cmd", ("extra_shell_script", "env_task_id")),
        Point(WORKER, "send_logs", ("task_id", "lines", "level")),
        *attributes(WORKER, "temp_config_path", "_extra_shell_script"),
        Point(WORKER, "_bootstrap", since=3),
        Point("definitions", "ENV_DOCKER_HOST_MOUNT"),
        # The launcher replaces this, in the container's agent.
        Point("helper.process", "get_program_invocation"),
    ),
)
