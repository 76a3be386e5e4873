"""Does an environment work on this worker? First from its files, then by running it."""

from agent_torch.doctor.examined import Result, examine
from agent_torch.doctor.imports import import_checks
from agent_torch.doctor.running import running_checks
from agent_torch.doctor.static import static_checks

__all__ = ["Result", "examine", "import_checks", "running_checks", "static_checks"]
