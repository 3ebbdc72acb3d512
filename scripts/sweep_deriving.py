"""Derive a kernel for each norm variant and elementwise class of Transformers.

    python scripts/sweep_deriving.py results.jsonl [CLASS...] [--gpu] [--jobs N] [--table FILE]

Classes with the same `forward` are one form, and one class stands for it: the first that a twin
runs. `new` has to prove its kernel there. The result is then held to the stock class in value and
gradient, at the twin's sizes and with other numbers of rows: in float32 and float16 under the
interpreter, or with `--gpu` in bfloat16 on the card. A stopped sweep resumes from the results file.
"""

import argparse
import ast
import gc
import json
import logging
import multiprocessing
import os
import re
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

if "--gpu" not in sys.argv:  # Triton and torch read these as they are imported
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", TRANSFORMERS_VERBOSITY="error")

import torch
import transformers
from transformers.activations import ACT2FN
from transformers.models.auto.configuration_auto import (
    CONFIG_MAPPING_NAMES,
    model_type_to_module_name,
)

from kernelgen.compare.outcomes import Failed, StockFailed
from kernelgen.compat.triton import speed_up_interpreter
from kernelgen.core.errors import UsageError, one_line
from kernelgen.core.paths import PROJECT_TEMPLATE
from kernelgen.model import resolve_model
from kernelgen.plan.facts import Facts
from kernelgen.plan.spec import Request
from kernelgen.recipes.catalog import recipes
from kernelgen.scaffold.destination import ProjectOptions, find_destination
from kernelgen.scaffold.draft import Draft

sys.path += [str(Path(__file__).parents[1] / "tests/deriving")]
sys.path += [str(PROJECT_TEMPLATE / "{{cookiecutter.name}}/tests")]
from derived_code import Layer, assert_same

GPU = "--gpu" in sys.argv
DTYPES = [torch.bfloat16] if GPU else [torch.float32, torch.float16]
LIBRARY = Path(transformers.__file__).parent
# The census goes by these words and not by the tracer, so that the tracer's misses count.
HAS_CHILDREN = re.compile(r"nn\.(?!Parameter|Buffer|Module\b|functional|init|\w*Norm\b)[A-Z]")
OTHER_WORK = re.compile(
    r"@|\b(linear|matmul|mm|bmm|einsum|conv\w*|embedding|topk|sort|arg\w+|gather|scatter\w*|cat"
    r"|stack|pad|interpolate|arange|\w*pool\w*|cumsum|rand\w*|dropout|drop_path|index_\w+|\w*fft\w*"
    r"|repeat\w*|pixel_\w+|unfold|raise NotImplementedError|for)\b"
)
OTHER_KINDS = re.compile("Embedding|Pooler|Loss|PadLayer|Subsample|Projection|Preprocessor|NOP")
MOST_TYPES = 6  # to try for one form
Row = dict[str, Any]


def census() -> list[list[tuple[str, str]]]:
    """For each form, its classes with their model types."""
    types = defaultdict(list)
    for model_type in CONFIG_MAPPING_NAMES:
        types[model_type_to_module_name(model_type)].append(model_type)
    forms = defaultdict(list)
    for path in sorted(LIBRARY.glob("models/*/modeling_*.py")):
        for source in re.findall(r"^class .*?(?=^\S(?<!\))|\Z)", path.read_text(), re.M | re.S):
            for name, form in _as_form(source):
                forms[form] += [(name, model_type) for model_type in types[path.parent.name]]
    activations = {type(ACT2FN[name]).__name__: f"llama:{name}" for name in reversed(ACT2FN)}
    activations["XIELUActivation"] = "apertus"  # elsewhere its parameters are always bfloat16
    return [
        *(classes for classes in forms.values() if classes),
        *([pair] for pair in activations.items()),
    ]


def _as_form(source: str) -> Iterator[tuple[str, str]]:
    is_module = re.match(r"class \w+\((torch\.)?nn\.(Module|\w+Norm)\)", source)
    if not is_module or "def forward" not in source or HAS_CHILDREN.search(source):
        return
    cls: Any = ast.parse(source).body[0]
    methods = {node.name: node for node in cls.body if isinstance(node, ast.FunctionDef)}
    built = ast.unparse(methods.pop("__init__", ast.Pass()))
    methods.pop("extra_repr", None)
    for method in methods.values():
        method.body = method.body[ast.get_docstring(method) is not None :]
    form = "\n".join(ast.unparse(step) for method in methods.values() for step in method.body)
    has_children = re.search(r"= [A-Z]\w+(\[.*\])?\(|_config\(", built)
    if not (has_children or OTHER_WORK.search(form) or OTHER_KINDS.search(cls.name)):
        yield cls.name, form


def sweep_form(classes: list[tuple[str, str]]) -> Row:
    logging.disable(logging.WARNING)
    row: Row = {"form": classes[0][0], "classes": len({name for name, _ in classes})}
    # A class's first model type is the whole model, and the others are its parts.
    firsts = [pair for index, pair in enumerate(classes) if pair[0] not in dict(classes[:index])]
    for name, model_type in list(dict.fromkeys(firsts + classes))[:MOST_TYPES]:
        try:
            facts = _facts(*model_type.split(":"))
            calls = facts.calls_of(facts.find_class(name))
        except UsageError:
            continue
        except Exception as error:
            return row | {
                "class": name,
                "type": model_type,
                "status": "broken",
                "detail": one_line(error),
            }
        if calls:
            status, detail = attempt(facts, calls)
            return row | {"class": name, "type": model_type, "status": status, "detail": detail}
    return row | {"status": "no twin"}


def _facts(model_type: str, activation: str = "") -> Facts:
    if not activation:
        return Facts(resolve_model(model_type))
    with tempfile.TemporaryDirectory() as folder:
        transformers.LlamaConfig(hidden_act=activation).save_pretrained(folder)
        return Facts(resolve_model(folder))


def attempt(facts: Facts, calls: list[Any]) -> tuple[str, str]:
    module, derived = calls[0].module, [r for r in recipes() if r.name == "derived"]
    request = Request(name="Swept", replaces=type(module).__name__)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            empty = Draft(find_destination(scratch, "swept", ProjectOptions()), facts)
            (spec,) = empty.with_kernel(derived, request).kernels
        _compare(calls[0])
    except UsageError as error:
        return "refused", error.message
    except (AssertionError, Failed, StockFailed) as error:
        return "wrong", one_line(error)
    except Exception as error:
        return "broken", one_line(error)
    return "derived", " ".join(spec.context["code"].stayed)


def _compare(call: Any) -> None:
    module, kwargs = call.module, call.kwargs
    ours = Layer(module, *call.args, **kwargs).on(module)

    def with_more_rows(value: Any) -> Any:
        is_batched = isinstance(value, torch.Tensor) and value.shape[:1] == call.args[0].shape[:1]
        return torch.cat([value, value.flip(0), value[:1]]) if is_batched else value

    for dtype in DTYPES:
        assert_same(ours, module, *call.args, dtype=dtype, keywords=kwargs)
    if call.args and not kwargs:
        assert_same(ours, module, *map(with_more_rows, call.args), dtype=DTYPES[0], falls_back=None)


def table(rows: list[Row]) -> str:
    tried = sorted((row for row in rows if "class" in row), key=lambda row: row["class"])
    forms, classes = Counter(row["status"] for row in tried), Counter[str]()
    for row in tried:
        classes[row["status"]] += row["classes"]
    lines = ["| Outcome | Forms | Classes |", "|---|---|---|"]
    lines += [f"| {status} | {forms[status]} | {classes[status]} |" for status in sorted(forms)]
    lines += ["", "| Class | Model type | Classes like it | Outcome |", "|---|---|---|---|"]
    lines += [
        f"| `{r['class']}` | `{r['type']}` | {r['classes']} | {r['status']}. {r['detail']} |"
        for r in tried
    ]
    return "\n".join([*lines, ""])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("results", type=Path)
    parser.add_argument("classes", nargs="*")
    parser.add_argument("--table", type=Path)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_intermixed_args()

    speed_up_interpreter()
    arguments.results.touch()
    rows = {r["form"]: r for r in map(json.loads, arguments.results.read_text().splitlines())}
    due = [
        classes
        for classes in census()
        if any(name in arguments.classes for name, _ in classes)
        or not (arguments.classes or classes[0][0] in rows)
    ]
    gc.freeze()
    # Transformers slows with each model that it imports. CUDA doesn't survive a fork.
    start, forms_a_process = ("spawn", None) if GPU else ("fork", 16)
    with multiprocessing.get_context(start).Pool(arguments.jobs, None, (), forms_a_process) as pool:
        for row in pool.imap_unordered(sweep_form, due):
            rows[row["form"]] = row
            with arguments.results.open("a") as results:
                print(json.dumps(row), file=results)
            print(*row.values(), flush=True)
    if arguments.table:
        arguments.table.write_text(table(list(rows.values())))
    return any(row["status"] in ("wrong", "broken") for row in rows.values())


if __name__ == "__main__":
    raise SystemExit(main())
