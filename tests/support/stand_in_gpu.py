"""Runs `Launch` with Triton's real dispatch and compiler, over a driver that only records launches.

It needs a process without the interpreter. It prints JSON: for each scenario and call, whether the
call skipped Triton's dispatch, and whether the driver got what Triton itself would have sent.
"""

import json
import os
import warnings
from contextlib import nullcontext
from itertools import count
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
import triton.language as tl
from torch._subclasses import FakeTensorMode
from triton.backends.compiler import GPUTarget

from kernelgen.templates.package._support import backend, launch, replay, runtime
from kernelgen.templates.package.rms_norm import kernel as rms_norm

NVIDIA, AMD = GPUTarget("cuda", 90, 32), GPUTarget("hip", "gfx942", 64)
STREAM = 7
sent, binaries = [], count(1)


def use_driver(target):
    def launcher(*arguments):
        *grid_to_metadata, _, _, _ = arguments[:9]  # the last three are for profilers
        values = [a.data_ptr() if isinstance(a, torch.Tensor) else a for a in arguments[9:]]
        sent.append((grid_to_metadata, values))

    driver = SimpleNamespace(
        get_current_device=lambda: target.backend,
        get_current_stream=lambda device: STREAM,
        get_current_target=lambda: target,
        launcher_cls=lambda source, metadata: launcher,
        utils=SimpleNamespace(
            load_binary=lambda *_: (1, next(binaries), 0, 0, 1024),
            unload_module=lambda module: None,
            get_device_properties=lambda device: {"max_shared_mem": 2**20},
        ),
    )
    triton.runtime.driver.set_active(driver)


@triton.jit
def fill(y_ptr, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + index, 1.0, mask=index < count)


@triton.jit(do_not_specialize=["count"])
def fill_any_count(y_ptr, count, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    tl.store(y_ptr + index, 1.0, mask=index < count)


def compare(launcher, calls, **triton_settings):
    """`calls` are (tensors, scalars) pairs."""
    kernel, results = launcher.kernel, []
    for tensors, scalars in calls:
        with patch.object(kernel, "run", wraps=kernel.run) as dispatch:
            launcher(3, tensors, *scalars)
        settings = {"enable_fp_fusion": True, **launcher.settings, **triton_settings}
        kernel[(3,)](*tensors, *scalars, **settings)
        # A constant's value is compiled in, and the real launcher ignores what is passed for it.
        ours, theirs = ((head, values[: len(tensors) + len(scalars)]) for head, values in sent[-2:])
        same = ours == theirs and len(sent[-1][1]) == len(sent[-2][1])
        results.append({"direct": not dispatch.called, "same": same, "binary": ours[0][4]})
    return results


def counts(kernel, *values):
    return compare(launch.Launch(kernel, BLOCK=64), [((small,), (value,)) for value in values])


def replays():
    """What the driver gets from a call and from a replay, with other tensors than recorded."""

    def two_norms(_, x, y):
        rms_norm._forward_launch(64, 0.0, True)(3, (x, None, None, x[64:]), 2, 1e-6)
        rms_norm._forward_launch(64, 0.0, True)(5, (x[64:], None, x, y), 1, 1e-3)

    taped, calls = replay.replayed(two_norms), []
    taped(None, small[:128], small[128:192])
    for function in (two_norms, taped):
        with patch.object(launch.Launch, "__call__", None) if function is taped else nullcontext():
            function(None, small[256:384], small[384:448])
        calls.append(repr(sent[-2:]))
    return calls


def scratch():
    """Each launch's input and output in a replay of three, and the addresses of its own two."""

    def three_norms(_, x):
        for _ in range(3):
            x = rms_norm.forward(x, None, 1e-6, 0.0, True)
        return x

    taped = replay.replayed(three_norms)
    for _ in range(2):
        y = taped(None, small[:192].view(3, 64))
    return [[values[0], values[3]] for _, values in sent[-3:]], [small.data_ptr(), y.data_ptr()]


def fallback_warnings(capability=(9, 0), **environment):
    """What two calls on such a GPU warn of, and whether they would use the kernel."""
    backend._gpu_obstacles.clear()
    runtime._warned.clear()
    with FakeTensorMode():
        x = torch.empty(2, 8, device="cuda:0")
    with (
        patch("torch.cuda.get_device_capability", lambda device: capability),
        patch.object(runtime, "PLAIN", (type(x),)),
        patch.dict(os.environ, environment),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        return [runtime.use_kernel(x), runtime.use_kernel(x), *(str(w.message) for w in caught)]


torch.cuda.current_device = lambda: -1  # the index of the CPU, where these tensors are
torch.cuda.get_device_capability = lambda device: (9, 0)
small, huge = torch.empty(4096), torch.empty(2**29 + 64)  # untouched, so it takes no memory
found = {}

use_driver(NVIDIA)
found["integers"] = counts(fill, 4096, 5, 1, 2**31 + 16, 64, 7, 1, 2**32)
found["widths"] = counts(fill_any_count, 4096, 5, 1, 2**31 + 16)
x, odd = small[:64], small[1:65]
rows = [((x, x, None, x), (n, 1e-6)) for n in (16, 1)] + [((odd, x, None, x), (1, 1e-6))] * 2
rows += [((x, None, None, x), (1, 1e-6))] * 2
found["norm"] = compare(
    rms_norm._forward_launch(64, 0.0, True), rows, OVERLAP=True, launch_pdl=True
)
found["replay"], found["scratch"] = replays(), scratch()
found["constant by position"] = compare(
    launch.Launch(fill), [((small,), (64, block)) for block in (64, 32, 128)]
)
with patch.object(triton, "__version__", "3.60.0"):
    found["unknown triton"] = counts(fill, 4096, 4096)

found["usable"] = fallback_warnings()
found["old gpu"] = fallback_warnings((6, 0))
found["no compiler"] = fallback_warnings(CC="/no/such/compiler")
with patch.object(triton.runtime.driver.active, "get_current_target", side_effect=OSError("no .h")):
    found["no driver"] = fallback_warnings()

use_driver(AMD)
found["amd"] = compare(launch.Launch(fill, BLOCK=64), [((y,), (64,)) for y in (small, huge, small)])
print(json.dumps(found))
