"""Compile SGLang's CUDA kernels for Hopper from the headers in its wheel. No GPU is needed.

    python -m benchmarks.peers.sglang_build FOLDER [LIBRARY...]

SGLang's own JIT needs the whole serving engine installed and a GPU present. This step needs only
nvcc and the wheels of sglang, apache-tvm-ffi and sgl-deep-gemm (which carries CUTLASS).
"""

import argparse
import importlib.util
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

CLUSTER_SIZES = (16, 8, 4, 3, 2)


@dataclass(frozen=True)
class Library:
    header: str
    exports: dict[str, str]  # Python name -> C++ function in the namespace sglang
    flags: tuple[str, ...] = ()


def _top_k(*flags: str) -> Library:
    entries = {"plan": "plan", "paged": "transform_paged", "ragged": "transform_ragged"}
    return Library(
        "deepseek_v4/topk_v2.cuh",
        {name: f"TopKKernel<true>::{entry}" for name, entry in entries.items()},
        # Mode 2 is the deterministic one. Seven clusters of 16 blocks fit an H100 or H200.
        ("-DSGL_TOPK_MODE=2", "-DSGL_TOPK_V2_MAX_C16_OCC1=7", *flags),
    )


def _deep_select(dtype: str, index: str, order: str, with_scores: bool) -> Library:
    """DeepSelect with the tunings that SGLang gives it, for one choice of outputs."""
    switches = [order == "score", order == "index", with_scores]
    outputs = ", ".join([dtype, index, *(str(switch).lower() for switch in switches)])

    def kernel(kind: str, max_k: int, tunings: list[str], cluster: int = 1) -> str:
        configs = (
            f"TopkSelectConfig<{outputs}, {max_k}, {t}, 512, {cluster}, false>" for t in tunings
        )
        return f"deep_select::{kind}<{', '.join(configs)}>::topk"

    # Threads, blocks per SM, scores per round, rebuild threshold, pipeline depth.
    one_wave = "512, 1, 8192, 4096, 5"
    if dtype == "fp32_t":
        tunings = {512: ["512, 1, 8192, 4096, 3"], 1024: ["512, 1, 8192, 4096, 3"]}
        tunings[4096] = ["256, 1, 4096, 4096, 3"]
    else:
        tunings = {
            512: [one_wave, "256, 2, 4096, 4096, 4"],
            1024: [one_wave, "256, 2, 4096, 4096, 3"],
        }
        tunings[4096] = ["512, 1, 8192, 4096, 3"]
        if order == "any":
            tunings[512].append("256, 3, 4096, 2048, 2")
    exports = {f"up_to_{k}": kernel("TopkNormal", k, tuning) for k, tuning in tunings.items()}
    if dtype == "bf16_t":
        exports |= {
            f"cluster_{n}": kernel("TopkCluster", 1024, [one_wave], n) for n in CLUSTER_SIZES
        }
    flags = "--expt-extended-lambda --use_fast_math --ftz=false -Xptxas=--register-usage-level=10"
    return Library("deep_select/entry.cuh", exports, tuple(flags.split()))


LIBRARIES = {
    "sglang_deterministic_float32": _top_k(),
    "sglang_deterministic_bfloat16": _top_k("-DSGL_TOPK_SCORE_BF16"),
    "sglang_occupancy": Library(
        "occupancy/cluster_probe.cuh", {"max_clusters": "get_max_active_clusters"}
    ),
    "sglang_gate": Library(
        "moe/route_warp.cuh",
        {
            f"experts_{experts}": f"moe::route_warp::RouteWarpKernel<{experts}, 6, 1, 1, "
            "SQRTSOFTPLUS, bf16_t, fp32_t, true, true, false, false>::run"
            for experts in (256, 384)
        },
    ),
    "sglang_hash_gate": Library("deepseek_v4/hash_topk.cuh", {"run": "HashTopKKernel<true>::run"}),
    "deep_select_bfloat16_index_int32": _deep_select("bf16_t", "int32_t", "index", False),
    "deep_select_float32_index_int32": _deep_select("fp32_t", "int32_t", "index", False),
    "deep_select_bfloat16_index_int64_scores": _deep_select("bf16_t", "int64_t", "index", True),
    "deep_select_float32_score_int32_scores": _deep_select("fp32_t", "int32_t", "score", True),
    "deep_select_bfloat16_any_int32": _deep_select("bf16_t", "int32_t", "any", False),
    "deep_select_float32_any_int32": _deep_select("fp32_t", "int32_t", "any", False),
    "deep_select_bfloat16_any_int64_scores": _deep_select("bf16_t", "int64_t", "any", True),
}


def package_folder(name: str) -> Path:
    """Where a package is installed, found without importing it."""
    spec = importlib.util.find_spec(name)
    if spec is None or not spec.submodule_search_locations:
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    return Path(spec.submodule_search_locations[0])


def build(name: str, folder: Path) -> Path:
    """The library `name` in `folder`, compiled first unless it is there."""
    target = folder / f"{name}.so"
    if target.exists():
        return target
    library = LIBRARIES[name]
    jit, tvm = package_folder("sglang") / "kernels/jit", package_folder("tvm_ffi")
    includes = [jit / "include", jit / "csrc", tvm / "include"]
    if name.startswith("deep_select"):
        vendor = jit / "csrc/deep_select/vendor"
        cutlass = package_folder("deep_gemm") / "include"
        includes += [vendor, vendor / "3rdparty/kerutils/include", cutlass]
    headers = ["tvm/ffi/extra/c_env_api.h", "tvm/ffi/function.h", library.header]
    lines = [*(f"#include <{header}>" for header in headers), "namespace sglang {"]
    lines += [f"TVM_FFI_DLL_EXPORT_TYPED_FUNC({a}, ({b}));" for a, b in library.exports.items()]
    print(f"Compiling {target}, which takes a minute or two", file=sys.stderr, flush=True)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        source, output = Path(scratch, "entry.cu"), Path(scratch, "entry.so")
        source.write_text("\n".join([*lines, "}\n"]))
        command = [
            *("nvcc", "-shared", "-std=c++20", "-O3", "--expt-relaxed-constexpr"),
            *("-gencode=arch=compute_90a,code=sm_90a", "-DSGL_CUDA_ARCH=900"),
            *("-Xcompiler=-fPIC", "-Xfatbin=-compress-all", "-Xlinker=--strip-all"),
            *(f"-I{include}" for include in includes),
            *library.flags,
            *(f"-L{tvm / 'lib'}", "-ltvm_ffi", str(source), "-o", str(output)),
        ]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"nvcc could not compile {name}:\n{done.stderr[-4000:]}")
        output.replace(target)
    return target


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Compile SGLang's CUDA kernels for Hopper.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("libraries", nargs="*", choices=LIBRARIES, metavar="library")
    arguments = parser.parse_args()
    for library_name in arguments.libraries or LIBRARIES:
        build(library_name, arguments.folder)
