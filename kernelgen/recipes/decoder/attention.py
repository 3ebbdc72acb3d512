"""The attention recipe's forward, with the stock projections and the layer's `attend`."""

import ast
import inspect
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ...plan import own_code
from ...plan import stock_code as code
from ...plan.facts import Facts
from ...plan.probing import close, seeded
from ...templates.package.decoder import reference
from ..attention import match as attention
from . import copies, fusing

_EAGER = "eager_attention_forward"


@dataclass(frozen=True)
class Attention:
    forward: ast.FunctionDef
    norms: tuple[str, ...]  # of q and k
    assumed: dict[str, Any]


def match_attention(facts: Facts, cls: Any) -> Attention:
    found = attention.match_attention(facts, cls)
    copies.checked(cls, own_code.forward_of(cls))
    layers = ", ".join(f"self.{name}" for name in found.projections)
    projecting = f"qkv, widths = project_together({{x}}, None, [{layers}])"
    forward = copies.undecorated(cls, found.fused(projecting, "widths", _head_counts(found)))
    functions = _attention_functions(forward)

    def change(node: Any) -> ast.AST | None:
        if not any(fusing.is_call_of(node, name) for name in functions) or len(node.args) < 4:
            return None
        op = ["attend_with_sinks", _EAGER] if _has_sinks(facts, cls, node) else ["attend"]
        name, *first = map(code.expression, op)
        return ast.Call(name, [*first, node.func, *node.args], node.keywords)

    code.rewrite(forward, change)
    _write_into_the_cache(forward.body)
    return Attention(forward, found.head.norms if found.head else (), found.assumed(facts, cls))


def launches_saved(facts: Facts, paths: list[str]) -> int:
    cls = type(facts.modules[paths[0]])
    return len(paths) * attention.match_attention(facts, cls).launches_saved(facts.calls_of(cls)[0])


def _head_counts(found: attention.Attention) -> str:
    """As code. A rank of a sharded model has fewer heads than the config says."""
    if not found.head:
        return ""
    size, queries = f"self.{found.head.size_attribute}", "self.config.num_attention_heads"
    if len(found.projections) == 1:
        return f"[{queries}, *2 * [(widths[0] // {size} - {queries}) // 2]]"
    return f"[width // {size} for width in widths]"


def _write_into_the_cache(lines: list[ast.stmt]) -> None:
    """Where `split_heads` hands k and v straight to the cache, it can write them there itself."""
    for first, second in pairwise(lines):
        match first, second:
            case (
                ast.Assign(
                    targets=[ast.Tuple(elts=[_, ast.Name(id=k), ast.Name(id=v), *_])],
                    value=ast.Call(func=ast.Name(id="split_heads")) as call,
                ),
                ast.If(test=test, body=[ast.Assign(value=ast.Call() as update) as line], orelse=[]),
            ):
                cache, layer = ast.unparse(update.func).removesuffix(".update"), "self.layer_idx"
                usual = f"{k}, {v} = {cache}.update({k}, {v}, {layer}"
                if ast.unparse(test) == f"{cache} is not None" and ast.unparse(line).startswith(
                    (f"{usual})", f"{usual},")
                ):
                    slot = code.expression(f"slot_in({cache}, {layer})")
                    call.keywords.append(ast.keyword("into", slot))


def _attention_functions(forward: ast.FunctionDef) -> set[str]:
    """The variables that hold a function from Transformers' table of attention functions."""
    return code.names_written(
        node
        for node in ast.walk(forward)
        if isinstance(node, ast.Assign) and attention.FUNCTIONS in code.names_read([node])
    )


def _has_sinks(facts: Facts, cls: Any, call: ast.Call) -> bool:
    """Whether the call passes sinks, and the model's eager function is the reference for them."""
    names = [code.own_attribute(k.value) for k in call.keywords if k.arg == "s_aux"]
    eager = inspect.unwrap(cls.forward).__globals__.get(_EAGER)
    if not (names and names[0] and eager):
        return False
    pairs = [(c.module, getattr(c.module, names[0], None)) for c in facts.calls_of(cls)]
    verdicts = [_matches(eager, *pair) for pair in pairs if isinstance(pair[1], Tensor)]
    return bool(verdicts) and all(verdicts)


def _matches(eager: Any, module: Any, sinks: Tensor) -> bool:
    key_heads = sinks.numel() // getattr(module, "num_key_value_groups", 1)
    with seeded():
        q, mask = torch.randn(2, sinks.numel(), 1, 8), torch.randn(2, 1, 1, 3)
        k, v = torch.randn(2, 2, key_heads, 3, 8)
        try:
            found, _ = eager(module, q, k, v, mask, scaling=0.5, s_aux=sinks)
        except (RuntimeError, TypeError):  # it wants other shapes or arguments
            return False
        return sinks.ndim == 1 and close(found, reference.attend(q, k, v, mask, 0.5, sinks))
