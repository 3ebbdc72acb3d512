import pytest

import kernelgen
from kernelgen.scaffold.destination import ProjectOptions, find_destination
from kernelgen.scaffold.draft import start_draft
from kernelgen.workflows.optimize import choose_kernels


@pytest.mark.parametrize(
    ("model", "classes"),
    [
        pytest.param("apertus", ["XIELUActivation"], marks=pytest.mark.thorough),
        pytest.param("qwen3_next", ["Qwen3NextRMSNormGated"], marks=pytest.mark.slow),
    ],
)
def test_what_no_recipe_takes_is_derived_and_every_kernel_still_runs(model, classes, tmp_path):
    empty = start_draft(find_destination(tmp_path, "all-kernels", ProjectOptions(model)))
    draft, _ = choose_kernels(empty, train=False, timed=False)
    assert {f"Derived{name}" for name in classes} <= set(draft.write().layers)
    (result,) = kernelgen.check(tmp_path, only=["kernel-ran"]).checks
    assert result.status == "passed", result.detail
