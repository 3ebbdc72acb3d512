"""The proof before writing runs the Triton code, and leaves the process as it found it."""

import os
from types import ModuleType

import pytest
import torch

from kernelgen.core.files import read_tree
from kernelgen.core.processes import call_in_child
from kernelgen.model import resolve_model
from kernelgen.plan.facts import Facts
from kernelgen.scaffold.proving import find_fault

KERNEL = "torch-ext/rmsnorm/rms_norm/kernel.py"
WRONG_FORWARD = b"/ WIDTH + eps", b"/ (WIDTH + 1) + eps"
WRONG_BACKWARD = b"dy - unit *", b"dy + unit *"


def fault_with(project, old, new):
    files = {
        name: text for name, text in read_tree(project).items() if not name.startswith("build/")
    }
    assert old in files[KERNEL]
    files[KERNEL] = files[KERNEL].replace(old, new)
    return find_fault(files, Facts(resolve_model(None), None))


def test_wrong_triton_code_is_found_though_its_reference_is_right(rmsnorm_project):
    fault = fault_with(rmsnorm_project, *WRONG_FORWARD)
    assert fault == "with its Triton code running, its output differs from the stock model's"


def in_a_users_process(project):
    import triton.language as tl

    from kernelgen.compat.gpus import GPUS, Planned, compiled_for

    def language():
        return [dict(vars(space)) for space in (tl, tl.core, tl.math, tl.tensor, tl.dtype)]

    before = language()
    fault = fault_with(project, *WRONG_BACKWARD)
    changed = [
        name
        for was, now in zip(before, language(), strict=True)
        for name in was | now
        if was.get(name) is not now.get(name) and not isinstance(now.get(name), ModuleType)
    ]
    changed += os.environ.keys() & {"TRITON_INTERPRET"}

    import triton

    @triton.jit
    def total(x_ptr):
        tl.store(x_ptr, tl.sum(tl.sigmoid(tl.load(x_ptr + tl.arange(0, 64)))))

    return fault, changed, compiled_for(GPUS[0], Planned(total, (torch.empty(0),), {}))


@pytest.mark.thorough
def test_a_process_without_the_interpreter_runs_it_and_can_still_compile(rmsnorm_project):
    environment = {"TRITON_INTERPRET": None}
    fault, changed, compiled = call_in_child(
        in_a_users_process, rmsnorm_project, environment=environment
    )
    assert fault == "with its Triton code running, its gradients differ from the stock model's"
    assert changed == []
    assert isinstance(compiled, int), compiled
