import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelgen.publishing.compatibility import breaks
from kernelgen.publishing.interface import Unreadable, read_interface

PACKAGE = {
    "__init__.py": 'from . import layers\nfrom .norm import rms\n\n__all__ = ["layers", "rms"]\n',
    "norm/__init__.py": "from .op import _rms as rms\n",
    "norm/op.py": "def _rms(x, weight, eps=1e-06): ...\n",
    "layers.py": """
try:
    from transformers import WeightRenaming
except ImportError:
    WeightRenaming = None

class Fused(nn.Module):
    can_torch_compile = True

    def forward(self, hidden_states: Tensor) -> Tensor:
        return hidden_states

class FusedLayout(nn.Module):
    if WeightRenaming:
        conversion_mapping = [WeightRenaming("mlp.down.weight", "norm.down.weight")]

    def __init__(self, norm, mlp):
        self.scale = nn.Parameter(torch.ones(4))
        self.down = mlp.down
        self.eps = norm.eps

    forward = Fused.forward

class Plain(nn.Module):
    def forward(self, x, **kwargs): ...

class _Helper(nn.Module):
    def forward(self, y): ...
""",
}


def interface(files):
    return read_interface({path: text.encode() for path, text in files.items()}.get)


def breaks_after(before, after):
    edited = {path: text.replace(before, after) for path, text in PACKAGE.items()}
    assert edited != PACKAGE
    return list(breaks(interface(PACKAGE), interface(edited)))


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        (', "rms"]', "]", "rms is no longer in __all__"),
        ("weight, eps", "scale, eps", "rms(x, weight, eps=1e-06) is now rms(x, scale, eps=1e-06)"),
        ("eps=1e-06", "eps=1e-05", "is now rms(x, weight, eps=1e-05)"),
        ("eps=1e-06", "eps", "is now rms(x, weight, eps)"),
        ("eps=1e-06", "*, eps=1e-06", "is now rms(x, weight, *, eps=1e-06)"),
        ("eps=1e-06", "bias=None, eps=1e-06", "is now rms(x, weight, bias=None, eps=1e-06)"),
        ("eps=1e-06", "eps=1e-06, *, out", "is now rms(x, weight, eps=1e-06, *, out)"),
        ("class Plain", "class Simple", "the layer Plain is gone"),
        ("class FusedLayout", "class Storage", "the layer FusedLayout is gone"),
        ("class _Helper", "class PlainLayout", "Plain now has a Layout"),
        ("hidden_states", "x", "FusedLayout.forward(self, hidden_states) is now"),
        ("Tensor)", "Tensor, mask=None)", "is now Fused.forward(self, hidden_states, mask=None)"),
        (", **kwargs", "", "is now Plain.forward(self, x)"),
        ("    forward = Fused.forward", "", "FusedLayout.forward is gone"),
        ("norm, mlp)", "mlp, norm)", "is now FusedLayout.__init__(self, mlp, norm)"),
        ("self.scale", "self.gain", "of FusedLayout were down, scale; now down, gain"),
        ("self.down =", "self.out =", "were down, scale; now scale"),
        ("self.eps = norm.eps", "self.up: nn.Linear = nn.Linear(4, 4)", "now down, scale, up"),
        ("self.eps = norm.eps", "self.register_buffer('b', b)", "now b, down, scale"),
        ("compile = True", "compile = False", "Fused.can_torch_compile is no longer true"),
        ("compile = True", "compile = True; has_backward = False", "has_backward is no longer"),
    ],
)
def test_a_break_is_named(before, after, reason):
    assert reason in "\n".join(breaks_after(before, after))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("return hidden_states", "return faster(hidden_states)"),
        (": Tensor) -> Tensor", ")"),
        ("eps=1e-06", "eps=1e-6, bias=None, *, out=None"),
        ("weight, eps", "weight=None, eps"),
        ("**kwargs", "**rest"),
        ("self.eps", "self.epsilon"),
        ("class _Helper", "class Added"),
        ("self, y", "self, y, z"),
        ('"rms"]', '"rms"]\n__all__ += ["more"]'),
        ("    forward = Fused.forward", "    def forward(self, hidden_states): ..."),
        ("class Plain(nn.Module):", "class Plain(_Base): ...\nclass _Base(nn.Module):"),
        ("class Plain(nn.Module):", "Plain = Renamed\nclass Renamed(nn.Module):"),
    ],
)
def test_what_users_cannot_notice_passes(before, after):
    assert breaks_after(before, after) == []


@pytest.mark.parametrize("names", ["Fused, FusedLayout, Plain", "*"])
def test_layers_may_move_into_a_folder(names):
    moved = {path.replace("layers.py", "layers/all.py"): text for path, text in PACKAGE.items()}
    moved["layers/__init__.py"] = f"from .all import {names}\n"
    assert interface(moved) == interface(PACKAGE)


def test_circular_names_end():
    layers = (
        "from .layers import *\na = b\nb = a\nclass A(B):\n def forward(): ...\nclass B(A): ..."
    )
    assert set(interface(PACKAGE | {"layers.py": layers}).layers) == {"A", "B"}


@pytest.mark.parametrize(
    "files", [{"layers.py": "def ("}, {"layers.py": "\0"}, {"__init__.py": "__all__ = dir()"}]
)
def test_source_that_hides_its_interface(files):
    with pytest.raises(Unreadable):
        interface(PACKAGE | files)


@st.composite
def signatures(draw):
    names = draw(st.lists(st.sampled_from("abc"), unique=True))
    required, by_place = (draw(st.integers(0, len(names))) for _ in range(2))
    arguments = [name if place < required else f"{name}=0" for place, name in enumerate(names)]
    if by_place < len(names):
        arguments.insert(by_place, "*")
    return ", ".join(arguments)


@given(signatures(), st.lists(signatures(), min_size=20, max_size=20))
def test_a_change_that_passes_binds_every_old_call_alike(old, candidates):
    def package(arguments):
        return interface({"__init__.py": f"__all__ = ['f']\ndef f({arguments}): ..."})

    def bound(arguments, call):
        try:
            return eval(f"(lambda {arguments}: locals())({call})")
        except TypeError:
            return None

    assert not list(breaks(package(old), package(old)))
    keywords = ["", "a=4", "b=5", "c=6", "a=4, b=5", "a=4, c=6", "b=5, c=6", "a=4, b=5, c=6"]
    calls = ["1, 2, 3, "[: 3 * count] + named for count in range(4) for named in keywords]
    for new in candidates:
        if not list(breaks(package(old), package(new))):
            for call in calls:
                if (before := bound(old, call)) is not None:
                    after = bound(new, call)
                    assert after is not None and before.items() <= after.items(), (new, call)
