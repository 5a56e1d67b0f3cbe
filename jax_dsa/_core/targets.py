"""The hardware that a program is lowered for, and the sets of it that routes run on."""

from collections.abc import Container
from dataclasses import dataclass

from jax_dsa._core.gpu import compute_capability


@dataclass(frozen=True)
class Target:
    """A JAX platform and, for "cuda", a compute capability with 90 for 9.0."""

    platform: str
    capability: int | None = None

    @classmethod
    def on(cls, platform: str) -> "Target":
        return cls(platform, compute_capability() if platform == "cuda" else None)

    def __str__(self) -> str:
        if self.capability is None:
            return self.platform
        return f"{self.platform} (compute capability {self.capability / 10})"


@dataclass(frozen=True)
class Targets:
    """A set of targets. None stands for every platform, or every compute capability."""

    description: str
    platform: str | None = None
    capabilities: Container[int] | None = None

    def has_platform(self, platform: str) -> bool:
        return self.platform in (None, platform)

    def __contains__(self, target: Target) -> bool:
        has_chip = self.capabilities is None or target.capability in self.capabilities
        return self.has_platform(target.platform) and has_chip

    def __str__(self) -> str:
        return self.description


ANYWHERE = Targets("any device")
CPU = Targets("CPUs", "cpu")
NVIDIA = Targets("NVIDIA GPUs from Ampere on", "cuda", range(80, 1000))
HOPPER = Targets("Hopper GPUs", "cuda", {90})
