"""A fused forward computes what the stock one does, however its statements are arranged."""

import ast

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from kernelgen.recipes.decoder import fusing
from kernelgen.templates.package import decoder

ROLES = {"norm": "norm", "mlp": "step", "attn": "step", "drop": "dropout"}


class Children:
    """None of these commute, so a step in the wrong place changes the result."""

    norm, mlp, drop, gain = nn.Softplus(), nn.Tanh(), nn.Sigmoid(), 0.3
    attn = nn.GRU(2, 2).double().requires_grad_(False)  # it gives a tuple


def source(lines):
    return "def forward(self, a, b, c, flag):\n" + "".join(f"    {line}\n" for line in lines)


def fused(lines):
    function = ast.parse(source(lines)).body[0]
    fusing.fuse(function, ROLES, {"attn": "input"})
    return ast.unparse(ast.fix_missing_locations(function))


def result(text, flag):
    scope = dict(vars(decoder))
    exec(text, scope)
    inputs = torch.linspace(-1, 2, 6, dtype=torch.float64).view(3, 1, 2)
    return scope["forward"](Children, *inputs, flag)


names = st.sampled_from("aabc")
expressions = st.recursive(
    names,
    lambda inner: st.one_of(
        st.builds("self.{}({})".format, st.sampled_from(["norm", "mlp", "drop"]), inner),
        st.builds("({} + {})".format, inner, inner),
        st.builds("({} * self.gain)".format, inner),
        st.builds("({} if flag else {})".format, inner, inner),
    ),
    max_leaves=2,
)
simple = st.one_of(
    st.builds("{} = {}".format, names, expressions),
    st.builds("{} = self.norm({})".format, names, names),
    st.builds("{} = self.norm({} + 1)".format, names, names),
    st.builds("{} = self.mlp({})".format, names, names),
    st.builds("{} = {} + {}".format, names, names, names),
    st.builds("{}, {} = self.attn({})".format, names, names, expressions),
    st.builds("{}, _ = self.attn(input={})".format, names, names),
)
statements = st.one_of(
    simple,
    st.builds("if flag: {}; {}".format, simple, simple),
    st.builds("if flag: {}\n    else: {}; {}".format, simple, simple, simple),
    st.builds(
        "if flag: {}\n    elif {}.sum() > 1: {}\n    else: {}".format, simple, names, simple, simple
    ),
)


@settings(max_examples=200)
@given(st.lists(statements, min_size=2, max_size=5), st.sampled_from(["a", "a + b", "(a, b, c)"]))
def test_any_forward_gives_the_same_values_once_fused(lines, returned):
    lines = [*lines, f"return {returned}"]
    for flag in (False, True):
        expected = result(source(lines), flag)
        torch.testing.assert_close(result(fused(lines), flag), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("lines", "around"),
    [
        (["b = a", "a = self.norm(a)", "a = self.mlp(a)", "a = b + a"], "norm residual"),
        (["a = a + self.mlp(self.norm(a))"], "norm residual"),
        (["b, _ = self.attn(input=a)", "b = self.norm(b)", "a = a + b"], "post_norm residual"),
        (["b = self.mlp(a)", "a = a + self.drop(b) * self.gain"], "dropout gain residual"),
        (["b = self.mlp(a)", "a = self.norm(b + a)"], "residual"),
        (["b = self.norm(a)", "c = self.mlp(b)", "a = b * c"], ""),  # the norm has another reader
        (["a, a = self.attn(b)", "a = a + b"], ""),  # the second result is the one that is added
    ],
)
def test_what_joins_a_step(lines, around):
    (step,) = fusing.steps_in(ast.parse(fused([*lines, "return a"])))
    assert fusing.joined(step) == around.split()


@pytest.mark.parametrize("flag", [False, True])
@pytest.mark.parametrize(
    ("test", "other", "arounds"),
    [
        ("flag", "a, _ = self.attn(a)", ["norm residual", "norm residual"]),
        ("flag", "a = a * a", ["norm residual"]),
        ("a.sum() > 0", "a, _ = self.attn(a)", ["residual", "residual"]),  # it reads the norm
    ],
)
def test_a_norm_and_a_sum_join_the_steps_in_the_branches_between_them(flag, test, other, arounds):
    choice = [f"if {test}: a = self.mlp(a)", f"else: {other}"]
    lines = ["b = a", "a = self.norm(a - 1)", *choice, "a = b + a", "return a"]
    steps = fusing.steps_in(ast.parse(fused(lines)))
    assert [" ".join(fusing.joined(step)) for step in steps] == arounds
    assert result(fused(lines), flag).equal(result(source(lines), flag))
