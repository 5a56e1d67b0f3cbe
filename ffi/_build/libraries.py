"""The table of native libraries. Each is built, cached and loaded on its own."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from jax_dsa._core.errors import Unsupported

ARCHITECTURES = ("80", "89", "90", "100", "103", "120", "121")

SOURCES = Path(__file__).parent.parent / "csrc"

_LOCAL_INCLUDE = re.compile(r'^\s*#\s*include\s*"([^"]+)"', re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class Library:
    """One shared library.

    Attributes:
        name: What launchers ask for. It is unique on each platform.
        platform: "cpu" or "cuda".
        source: The file to compile, relative to `SOURCES`.
        targets: The C symbol of each FFI target. Target names are stored in users' exports.
        architectures: What nvcc compiles it for, such as "90", or "90a" for that chip alone.
    """

    name: str
    platform: str
    source: str
    targets: Mapping[str, str]
    architectures: tuple[str, ...] = ()

    @property
    def path(self) -> Path:
        return SOURCES / self.source

    def sources(self) -> list[Path]:
        """The source file, and the project's headers that it includes at any depth."""
        found = [self.path.resolve()]
        for path in found:
            for name in _LOCAL_INCLUDE.findall(path.read_text(encoding="utf-8")):
                places = ((folder / name).resolve() for folder in (path.parent, SOURCES))
                header = next(filter(Path.is_file, places), None)
                if header and header not in found:
                    found.append(header)
        return found

    def architectures_for(self, capabilities: Iterable[int]) -> tuple[str, ...]:
        """What to compile for GPUs of these compute capabilities (90 stands for 9.0)."""
        return tuple(sorted({self._architecture_for(each) for each in capabilities}))

    def _architecture_for(self, capability: int) -> str:
        # Machine code also runs on later chips of its generation, unless it ends in "a".
        generation = range(capability, capability // 10 * 10 - 1, -1)
        for architecture in (f"{capability}a", *map(str, generation)):
            if architecture in self.architectures:
                return architecture
        covered = ", ".join(f"sm_{each}" for each in self.architectures)
        raise Unsupported(
            f"the native {self.name} library covers {covered}, but the GPU is sm_{capability}"
        )


_TOP_K = {"jax_dsa_top_k_v1": "JaxDsaTopKV1"}


def _for_hopper(name: str, **targets: str) -> Library:
    return Library(name, "cuda", f"sm90/{name}/handler.cu", targets, ("90a",))


LIBRARIES = (
    Library("top_k", "cpu", "top_k/cpu_handler.cc", _TOP_K),
    Library("top_k", "cuda", "top_k/handler.cu", _TOP_K, ARCHITECTURES),
    _for_hopper("indexer_decode", jax_dsa_decode_v1="JaxDsaDecodeV1"),
    _for_hopper(
        "indexer_prefill",
        jax_dsa_indexer_scores_v1="JaxDsaIndexerScoresV1",
        jax_dsa_indexer_top_k_v1="JaxDsaIndexerTopKV1",
        jax_dsa_indexer_top_k_v2="JaxDsaIndexerTopKV2",
    ),
    _for_hopper("indexer_candidates", jax_dsa_indexer_candidates_v1="JaxDsaIndexerCandidatesV1"),
    _for_hopper("indexer_loss", jax_dsa_loss_target_v1="JaxDsaLossTargetV1"),
    _for_hopper("attention_forward", jax_dsa_sparse_mla_v1="JaxDsaSparseMlaV1"),
    _for_hopper("attention_backward", jax_dsa_sparse_mla_backward_v1="JaxDsaSparseMlaBackwardV1"),
    _for_hopper(
        "attention_unions",
        jax_dsa_union_mla_v1="JaxDsaUnionMlaV1",
        jax_dsa_union_mla_backward_v1="JaxDsaUnionMlaBackwardV1",
    ),
    _for_hopper(
        "attention_deterministic", jax_dsa_exact_mla_backward_v1="JaxDsaExactMlaBackwardV1"
    ),
    _for_hopper("attention_key_sets", jax_dsa_key_sets_v1="JaxDsaKeySetsV1"),
    _for_hopper("grouped_forward", jax_dsa_grouped_v1="JaxDsaGroupedV1"),
    _for_hopper("grouped_backward", jax_dsa_grouped_backward_v1="JaxDsaGroupedBackwardV1"),
    _for_hopper(
        "attention_expanded",
        jax_dsa_expanded_mla_v1="JaxDsaExpandedMlaV1",
        jax_dsa_expanded_mla_backward_v1="JaxDsaExpandedMlaBackwardV1",
    ),
)


def find_library(name: str, platform: str) -> Library:
    for library in LIBRARIES:
        if (library.name, library.platform) == (name, platform):
            return library
    raise Unsupported(f"there is no native {name} library for the platform {platform!r}")
