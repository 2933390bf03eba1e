"""How the kernels are compiled. setup.py runs this before anything is installed, so it imports nothing of ours."""

FLAGS = (
    *("-std=c++20", "-O3", "-g0", "-Wall", "-Wextra", "-fvisibility=hidden", "-fno-strict-aliasing"),
    # Python's own flags ask for wrapping integers, which keeps loops from being simplified.
    "-fno-wrapv",
    # A multiplication and an addition that the compiler fused in one tile and not in another would round differently.
    "-ffp-contract=off",
)

_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
# The fastest comes last.
INSTRUCTION_SETS = {
    "avx2": _AVX2,
    "avx-vnni": (*_AVX2, "-mavxvnni"),
    "avx512": _AVX512,
    "avx512-vnni": (*_AVX512, "-mavx512vnni"),
}


def library_name(part: str) -> str:
    """Of "hook", or of an instruction set."""
    return f"_{part.replace('-', '_')}"
