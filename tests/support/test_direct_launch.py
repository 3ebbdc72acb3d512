import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
pytestmark = [pytest.mark.thorough, pytest.mark.xdist_group("stand-in-gpu")]


def run_without_interpreter(*arguments):
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def found():
    return run_without_interpreter(Path(__file__).with_name("stand_in_gpu.py"))


@pytest.mark.parametrize(
    ("scenario", "direct", "binaries"),
    [
        ("integers", [0, 0, 0, 0, 1, 1, 1, 1], 4),
        ("widths", [0, 0, 0, 0], 2),
        ("norm", [0, 1, 0, 1, 0, 1], 3),
        ("constant by position", [0, 0, 0], 3),
        ("unknown triton", [0, 0], 1),
        ("amd", [0, 0, 0], 2),  # a storage over 2 GiB has its own binary
    ],
)
def test_each_call_runs_the_binary_that_triton_would_pick(found, scenario, direct, binaries):
    calls = found[scenario]
    assert all(call["same"] for call in calls)
    assert [call["direct"] for call in calls] == direct
    assert len({call["binary"] for call in calls}) == binaries


def test_a_replay_sends_the_driver_what_the_call_does(found):
    call, replay = found["replay"]
    assert call == replay


def test_a_replays_temporaries_lie_apart_in_one_buffer(found):
    launches, (x, y) = found["scratch"]
    first = launches[0][1]
    assert launches == [[x, first], [first, first + 1024], [first + 1024, y]]


def test_a_usable_gpu_gets_the_kernel_and_no_warning(found):
    assert found["usable"] == [True, True]


@pytest.mark.parametrize(
    ("scenario", "says"),
    [("old gpu", "sm_60"), ("no compiler", "needs a C compiler"), ("no driver", "OSError: no .h")],
)
def test_where_triton_cannot_run_there_is_one_warning(found, scenario, says):
    first, second, warning = found[scenario]
    assert not first and not second
    assert says in warning


def test_with_a_triton_that_lacks_what_the_kernels_import_the_reference_runs():
    program = """
import json, sys
sys.modules["triton.tools.tensor_descriptor"] = None
import torch
from kernelgen.templates.package import attention, layer_norm, norm_mlp
from kernelgen.templates.package._support import backend
y = norm_mlp.rms_norm(torch.tensor([3.0, -3.0]), None, 0.0)
print(json.dumps([y.tolist(), backend.obstacle(y)]))
"""
    values, obstacle = run_without_interpreter("-c", program)
    assert values == pytest.approx([1, -1])
    assert "need Triton 3.6" in obstacle
