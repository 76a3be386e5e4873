"""Loads the plugin once the ClearML agent has imported its worker. agent_torch.pth calls ``arm``.

Every Python process in the agent's environment runs this, so it imports nothing. It stands outside the
package because a task that inherits the system's packages may bring another ``agent_torch`` of its own.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Optional, Sequence

AGENT_MODULE = "clearml_agent.commands.worker"


class AgentFinder:
    """Finds nothing itself: it lets the other finders find the agent's module, and follows its loading."""

    @classmethod
    def find_spec(
        cls, name: str, path: "Optional[Sequence[str]]" = None, target: "Optional[ModuleType]" = None
    ) -> "Optional[ModuleSpec]":
        if name != AGENT_MODULE:
            return None
        others = (finder for finder in sys.meta_path if finder is not cls and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_plug_in(module: "ModuleType") -> None:
                execute(module)
                # A zip archive has one loader for all its modules.
                if module.__name__ == AGENT_MODULE:
                    _plug_in()

            spec.loader.exec_module = execute_and_plug_in  # type: ignore[method-assign]
        return spec


def arm() -> None:
    """Python reads a virtual environment's .pth files twice."""
    if not is_armed():
        sys.meta_path.insert(0, AgentFinder)


def is_armed() -> bool:
    return AgentFinder in sys.meta_path


def _plug_in() -> None:
    # A broken install of ours must not take the agent down with it.
    try:
        from agent_torch.plugin.patches import plug_in
    except (ImportError, SyntaxError) as error:
        print(f"agent-torch: not active, because it cannot be imported: {error}", file=sys.stderr)
    else:
        plug_in()
