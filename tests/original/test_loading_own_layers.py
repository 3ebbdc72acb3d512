import copy
import re
import warnings
from functools import partial

import pytest
import torch
from kernels import LocalLayerRepository, get_local_kernel
from own_code import BLOCK
from torch import nn

import kernelgen
from kernelgen.core.card import plain_snippets, read_uses, with_repo

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def package(block_project):
    loaded = get_local_kernel(kernelgen.build(block_project).root)
    loaded._support.runtime._warned.clear()
    return loaded


@pytest.fixture
def launches(package, monkeypatch):
    seen, forward = [], package.fast.kernel.forward
    monkeypatch.setattr(package.fast.kernel, "forward", lambda *a: seen.append(1) or forward(*a))
    return seen


def assert_as_its_class(module, call=None):
    """With the same random numbers, in the mode that it is in."""
    x, y = torch.randn(2, 5, 24, device=DEVICE)
    stock = copy.deepcopy(module)
    vars(stock).pop("forward", None)
    torch.manual_seed(0)
    wanted = stock(x, y, gain=3.0)
    torch.manual_seed(0)
    torch.testing.assert_close((module if call is None else call)(x, y, gain=3.0), wanted)
    torch.testing.assert_close(module.state_dict(), stock.state_dict())


def by_the_card(project, holder, cls):
    code = plain_snippets((project / "CARD.md").read_text())[0].replace('"cuda"', repr(DEVICE))
    local = partial(LocalLayerRepository, project)
    code = re.sub(r'LayerRepository\(\s*"[^"]*",[^)]*(layer_name)', r"local(\1", code)
    exec(code, {"Model": cls, "model": holder, "local": local})


@pytest.mark.filterwarnings("error:Running PyTorch code")
@pytest.mark.parametrize("route", ["card", "package", "kernelgen"])
def test_each_route_gives_the_kernel(route, block_project, package, launches, imported):
    cls = imported(BLOCK).Model
    module = cls(24, 2).to(DEVICE)
    holder = nn.ModuleDict({"inner": nn.Sequential(module)})
    if route == "card":
        by_the_card(block_project, holder, cls)
    elif route == "package":
        assert package.kernelize(module) is module
    else:
        assert kernelgen.kernelize(holder, kernel=block_project) is holder
    assert_as_its_class(module.train())
    assert_as_its_class(copy.deepcopy(module).eval())
    assert len(launches) == 2


@pytest.mark.filterwarnings("error:Running PyTorch code")
def test_a_class_in_main_with_no_file_gets_the_kernel(package, launches):
    scope = {"__name__": "__main__"}
    exec(BLOCK["helpers.py"], scope)
    exec(BLOCK["model.py"].replace("from helpers import project, swish", ""), scope)
    assert_as_its_class(package.kernelize(scope["Model"](24, 2).to(DEVICE)))
    assert launches


def edited(name, old, new):
    assert old in BLOCK[name]
    return {**BLOCK, name: BLOCK[name].replace(old, new)}


CHANGES = {
    "forward": edited("model.py", "* gain +", "* gain -"),
    "a default": edited("helpers.py", "beta=None", "beta=2.0"),
    "a method": edited("model.py", "swish(x) * y", "swish(x) + y"),
    "a constant": edited("model.py", "SHIFT = 0.25", "SHIFT = 0.5"),
    "a helper": edited("helpers.py", "torch.sigmoid", "torch.tanh"),
    "a helper's constant": edited("helpers.py", "1.702", "1.0"),
    "an import": edited("model.py", "SHIFT = ", "swish = F.mish\nSHIFT = "),
    "a decorator": edited("model.py", "    def gate", "    @torch.no_grad()\n    def gate"),
    "a child": edited("model.py", "x * self.weight", "x - self.weight"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_code_never_gets_the_old_maths(change, block_project, package, launches, imported):
    cls = imported(CHANGES[change]).Model
    module = cls(24, 2).to(DEVICE)
    if change != "a child":
        with pytest.raises(kernelgen.UsageError, match="isn't the code that this kernel was made"):
            kernelgen.kernelize(module, kernel=block_project)
    by_the_card(block_project, module, cls)
    with pytest.warns(UserWarning, match="has changed since this package was made"):
        assert_as_its_class(module)
    assert not launches


@pytest.mark.filterwarnings("error:Running PyTorch code")
def test_comments_and_helpers_that_are_called_may_change(package, launches, imported):
    files = edited("helpers.py", "return layer(x)", "return -layer(x)")
    files["model.py"] = files["model.py"].replace(
        "gain=1.0):", 'gain: float = 1.0):\n        "Hi."'
    )
    assert_as_its_class(package.kernelize(imported(files).Model(24, 2).to(DEVICE)))
    assert launches


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_a_change_after_loading_is_followed(compiled, package, launches, imported):
    file = imported(BLOCK)
    module = package.kernelize(file.Model(24, 2).to(DEVICE).eval())
    call = torch.compile(module, backend="eager", fullgraph=True) if compiled else module
    changes = [(file.swish.__globals__, "BETA", 3.0), (vars(file), "swish", torch.tanh)]
    changes += [(vars(module), "gate", torch.add)]
    with warnings.catch_warnings(action="ignore"):
        for table, name, value in changes:
            assert_as_its_class(module, call)
            with pytest.MonkeyPatch.context() as patch:
                patch.setitem(table, name, value)
                assert_as_its_class(module, call)
    assert len(launches) == len(changes)
    torch.compiler.reset()


def test_a_module_without_the_class_is_refused(block_project):
    with pytest.raises(kernelgen.UsageError, match=r"nothing that these kernels replace \(Model\)"):
        kernelgen.kernelize(nn.Linear(2, 2), kernel=block_project)


def test_a_push_points_only_the_cards_own_snippets_at_its_repo(block_project):
    theirs = '```python\nother = get_kernel("some/one", version=3).other\n```\n'
    card = with_repo((block_project / "CARD.md").read_text() + theirs, "owner/repo", 7)
    assert card.count('"owner/repo", version=7') == 2 and card.endswith(theirs)
    assert [(use.key, use.layer) for use in read_uses(card)] == [("Model", "Fast")]
