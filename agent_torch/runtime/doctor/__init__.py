"""Does an environment work on this worker? First from its files, then by running it."""

from agent_torch.runtime.doctor.finding import Finding
from agent_torch.runtime.doctor.running import running_checks
from agent_torch.runtime.doctor.static import static_checks

__all__ = ["Finding", "running_checks", "static_checks"]
