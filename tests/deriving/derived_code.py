"""Derives ops and layers, and imports them beside the shipped code, with no project or build."""

import ast
import copy
import importlib
import inspect
import itertools
import re
import tempfile
import textwrap
import warnings
from pathlib import Path
from types import MethodType

import torch
from accuracy import DEVICE, bound
from torch import nn

from kernelgen.compare.exact import in_float64
from kernelgen.compare.op import compare_op
from kernelgen.compare.tensors import poisoned_memory
from kernelgen.core.files import write_tree
from kernelgen.deriving.forward import rewrite, variables_of
from kernelgen.deriving.layer import in_folder, with_kernels
from kernelgen.deriving.op import derive_op
from kernelgen.plan import stock_code
from kernelgen.templates import package
from kernelgen.templates.package._support import channels_last, running_stats, runtime
from kernelgen.templates.package._support import stock as shipped
from kernelgen.templates.package._support import stock_code as shipped_code

_FOLDER = tempfile.TemporaryDirectory()
package.__path__.append(_FOLDER.name)
_numbers = itertools.count()


def new_name():
    return f"derived{next(_numbers)}"


def imported(files):
    """The ops in these files, by name."""
    write_tree(Path(_FOLDER.name), {path: text.encode() for path, text in files.items()})
    importlib.invalidate_caches()
    names = {path.partition("/")[0] for path in files}
    return {name: importlib.import_module(f"{package.__name__}.{name}") for name in names}


def op_from(reference, elements=None):
    """The module of the op whose `reference.py` defines `op` and `example`."""
    name = new_name()
    header = (
        "import math\nfrom typing import Optional\nimport torch\nfrom torch import Tensor, nn\n"
    )
    source = f"{header}F = nn.functional\n{textwrap.dedent(reference)}"
    source = source.replace("def op(", f"def {name}(")
    files = {"reference.py": source, **derive_op(name, source)}
    if elements:
        files["tuning.py"] = re.sub(r"elements=\d+", f"elements={elements}", files["tuning.py"])
    module = imported(in_folder(name, files))[name]
    module.op, module.plain = getattr(module, name), getattr(module.reference, name)
    return module


class Layer:
    """A forward that is derived from one call of `module`, and can be bound to any instance."""

    def __init__(self, module, *args, **kwargs):
        cls = type(module)
        forward = stock_code.forward_of(cls, own_code=True)
        names = {**inspect.unwrap(cls.forward).__globals__, cls.__name__: cls}
        calls = [variables_of(module, args, kwargs)]
        found = rewrite(forward, names, calls, new_name(), cls.__name__, in_full=True)
        self.code = with_kernels(found, [])
        self.source = ast.unparse(self.code.forward)
        self.ops = imported(self.code.files)
        names |= {name: getattr(op, name) for name, op in self.ops.items()}
        names |= {"is_stock": shipped.is_stock, "Stock": shipped.Stock, "nn": nn}
        names |= {"fall_back": runtime.fall_back, "function_name": shipped_code.function_name}
        names |= {"convolve_channels_last": channels_last.convolve_channels_last}
        names |= {"track_statistics": running_stats.track_statistics}
        exec(f"from __future__ import annotations\n{self.source}", names)
        self.forward = names["forward"]

    def on(self, module):
        module = copy.deepcopy(module)
        module.forward = MethodType(self.forward, module)
        return module


def _results(function, args, dtype, keywords):
    """The outputs and the gradients. `function` may be a module, which has more of those."""

    def prepared(value):
        if not isinstance(value, torch.Tensor):
            return value
        if not value.is_floating_point():
            return value.to(DEVICE)
        learnt = not isinstance(value, nn.Buffer)
        return value.detach().to(DEVICE, dtype).requires_grad_(learnt)

    args, keywords = list(map(prepared, args)), {k: prepared(v) for k, v in keywords.items()}
    leaves = [arg for arg in (*args, *keywords.values()) if getattr(arg, "requires_grad", False)]
    if isinstance(function, nn.Module):
        leaves += [p for p in function.to(DEVICE, dtype).parameters() if p.requires_grad]
    torch.manual_seed(0)
    outputs = function(*args, **keywords)
    outputs = [y for y in outputs if y is not None] if isinstance(outputs, tuple) else [outputs]
    generator = torch.Generator().manual_seed(1)
    weights = [torch.randn(y.shape, generator=generator, dtype=torch.float32) for y in outputs]
    loss = sum((y * w.bfloat16().to(y)).sum() for y, w in zip(outputs, weights, strict=True))
    if not loss.requires_grad:
        return outputs
    return [*outputs, *torch.autograd.grad(loss, leaves, materialize_grads=True)]


def assert_same(ours, stock, *args, dtype=torch.float32, falls_back=False, keywords=()):
    """`ours` equals `stock` in values and gradients, by the bound of a project's tests.

    `falls_back` says whether it has to run PyTorch code to be so. None allows either.
    """
    if isinstance(stock, nn.Module):
        ours, stock = copy.deepcopy(ours), copy.deepcopy(stock).to(dtype)
    args = [_rounded(arg, dtype) for arg in args]
    keywords = {name: _rounded(value, dtype) for name, value in dict(keywords).items()}
    runtime._warned.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = _results(ours, args, dtype, keywords)
    reasons = [str(w.message) for w in caught if "in place of a kernel" in str(w.message)]
    assert falls_back in (None, bool(reasons)), reasons
    plain = _results(stock, args, dtype, keywords)
    with in_float64():
        exact = _results(stock, args, torch.float64, keywords)
    for index, (got, theirs, truth) in enumerate(zip(found, plain, exact, strict=False)):
        assert (got.shape, got.dtype) == (theirs.shape, theirs.dtype)
        if truth.numel():
            error, most = (got - truth).abs().max(), bound(theirs, truth)
            assert error <= most, f"result {index} is off by {error:.2g}, over {most:.2g}"
    assert len(found) >= len(plain)


def _rounded(value, dtype):
    if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
        return value
    rounded = value.detach().to(dtype)
    return nn.Buffer(rounded) if isinstance(value, nn.Buffer) else rounded


def assert_op_is_right(module, example=None):
    """The op launches its kernels on `example`, and they agree with autograd on its reference."""

    def moved(value):
        if not isinstance(value, torch.Tensor):
            return value
        return nn.Buffer(value.to(DEVICE)) if isinstance(value, nn.Buffer) else value.to(DEVICE)

    torch.manual_seed(0)
    example = {name: moved(v) for name, v in (example or module.reference.example()).items()}
    runtime._warned.clear()
    with warnings.catch_warnings(), poisoned_memory():
        warnings.filterwarnings("error", "Running PyTorch code")
        compare_op(module.op, module.plain, example)
