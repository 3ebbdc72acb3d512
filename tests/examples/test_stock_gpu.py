import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kernelgen

IS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9
PROMPT_GATE = "project_tiles" if IS_HOPPER else "activation_forward"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fixture", "layer", "generating", "training"),
    [
        (
            "rmsnorm_project",
            "CustomRMSNorm",
            {"rms_norm_forward"},
            {"rms_norm_forward", "rms_norm_backward"},
        ),
        (
            "fusion_project",
            "RMSNormMLP",
            {"rms_norm_forward", PROMPT_GATE, "project_row"},
            {"rms_norm_backward", "activation_forward", "activation_backward"},
        ),
    ],
)
def test_stock_transformers_generates_and_trains_at_true_size(
    fixture, layer, generating, training, request, tmp_path
):
    project = kernelgen.build(request.getfixturevalue(fixture)).root
    script = Path(__file__).with_name("stock_gpu_user.py")
    user = subprocess.run(
        [sys.executable, script, project, layer, tmp_path], capture_output=True, text=True
    )
    assert user.returncode == 0, user.stderr
    seen = json.loads(user.stdout.splitlines()[-1])
    assert generating <= set(seen["generate"])
    assert training <= set(seen["train"])
    stock, first, second = seen["losses"]
    assert first == pytest.approx(stock, rel=2**-7)
    assert second < first
    assert not seen["imported_kernelgen"]
