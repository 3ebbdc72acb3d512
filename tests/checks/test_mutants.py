"""Mutation testing of `coverage`: no kernel that we ship can be wrong and pass."""

import random

import pytest
from mutants import kernels_of, mutant

import kernelgen

pytestmark = pytest.mark.thorough

PROJECTS = [
    "decoder_layer_project",
    "mixture_project",
    "loss_project",
    "rmsnorm_project",
    "fusion_project",
]


def survivors(project, kernels, folder):
    """Those that pass, or that are only named as not proved."""
    found = {}
    for number, kernel in enumerate(kernels):
        wrong = mutant(project, kernel, folder / str(number))
        (result,) = kernelgen.check(wrong, only=["coverage"]).checks
        if result.status != "failed" or "CompilationError" in result.detail:
            found[kernel.name] = result.detail
    return found


@pytest.mark.slow
@pytest.mark.parametrize("project", PROJECTS)
def test_no_mutant_survives(project, request, tmp_path):
    root = request.getfixturevalue(project)
    assert kernelgen.check(root, only=["coverage"]).checks[0].status == "passed"
    assert survivors(root, kernels_of(root), tmp_path) == {}


@pytest.mark.parametrize("project", PROJECTS)
def test_a_seeded_mutant_is_caught(project, request, tmp_path):
    root = request.getfixturevalue(project)
    assert survivors(root, random.Random(0).sample(kernels_of(root), 1), tmp_path) == {}
