from dataclasses import replace

import pytest

from scripts.llama_wheel import BuildError, Machine, choose_backend, make_recipe

PC = Machine("Linux", "x86_64", "glibc 2.36", "A CPU", ("avx2", "avx512f"), nvcc="", nvidia_gpus=())
WITH_CARD = replace(PC, nvcc="release 13.0", nvidia_gpus=("RTX 4060",))


def recipe(backend="cpu", cpu_target="native", user_args="", machine=PC, version="1"):
    return make_recipe(f"llama-cpp-python=={version}", backend, cpu_target, user_args, machine)


@pytest.mark.parametrize(
    ("asked", "user_args", "machine", "backend", "reason"),
    [
        ("auto", "", PC, "cpu", "no NVIDIA card"),
        ("auto", "", WITH_CARD, "cuda", "RTX 4060"),
        ("auto", "", replace(WITH_CARD, nvidia_gpus=()), "cpu", "BACKEND=cuda"),
        ("auto", "", replace(WITH_CARD, nvcc=""), "cpu", "install the CUDA toolkit"),
        ("auto", "", replace(PC, system="Darwin"), "metal", "Mac"),
        ("auto", "-DGGML_VULKAN=on", WITH_CARD, "vulkan", "CMAKE_ARGS"),
        ("auto", "-DGGML_CUDA=OFF", WITH_CARD, "cpu", "CMAKE_ARGS"),
        ("auto", "-DGGML_CUDA_FA=OFF", WITH_CARD, "cuda", "RTX 4060"),
        ("cpu", "", WITH_CARD, "cpu", "BACKEND=cpu"),
        ("cuda", "", PC, "cuda", "BACKEND=cuda"),
    ],
)
def test_the_backend_follows_the_machine_unless_the_user_says(asked, user_args, machine, backend, reason):
    chosen, why = choose_backend(asked, user_args, machine)
    assert chosen == backend
    assert reason in why


def test_a_misspelt_choice_lists_the_real_ones():
    with pytest.raises(BuildError, match="cuda"):
        choose_backend("cude", "", PC)
    with pytest.raises(BuildError, match="portable"):
        recipe(cpu_target="avx")


def test_builds_that_differ_never_share_a_cached_wheel():
    recipes = [
        recipe(),
        recipe(version="2"),
        recipe(cpu_target="portable"),
        recipe(user_args="-DGGML_BLAS=ON"),
        recipe(machine=replace(PC, features=("avx2",))),
        recipe(machine=replace(PC, libc="glibc 2.31")),
        recipe("cuda", machine=WITH_CARD),
        recipe("cuda", machine=replace(WITH_CARD, nvidia_gpus=("RTX 5090",))),
        recipe("cuda", machine=replace(WITH_CARD, nvcc="release 12.8")),
    ]
    assert len({recipe.key for recipe in recipes}) == len(recipes)


def test_a_portable_build_names_its_instruction_sets_whatever_the_builders_cpu():
    portable = recipe(cpu_target="portable")
    assert {"-DGGML_NATIVE=OFF", "-DGGML_AVX2=ON", "-DGGML_FMA=ON"} <= set(portable.cmake_args.split())
    assert portable == recipe(cpu_target="portable", machine=replace(PC, cpu="Another", features=()))
    arm = recipe(cpu_target="portable", machine=replace(PC, architecture="aarch64"))
    assert "AVX" not in arm.cmake_args
    assert ("+dotprod" in arm.cmake_args, arm.features) == (True, ("asimddp", "asimdhp"))
