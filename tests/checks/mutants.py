"""Making each kernel of a project wrong in turn, by doubling whatever it stores."""

import ast
import shutil

from kernelgen.checks.harness.inventory import triton_kernels
from kernelgen.core.files import read_tree
from kernelgen.core.project import open_project


def kernels_of(project):
    return triton_kernels(read_tree(open_project(project).sources, ".py"))


def mutant(project, kernel, folder):
    """The helpers that store for it get a wrong copy, so that no other kernel changes."""
    root = shutil.copytree(project, folder / project.name, ignore=shutil.ignore_patterns("build"))
    path = open_project(root).sources / kernel.file
    tree = ast.parse(path.read_text())
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    copies = {}

    def spoil(function):
        stores = 0
        for call in [node for node in ast.walk(function) if isinstance(node, ast.Call)]:
            if getattr(call.func, "attr", "") == "store":
                call.args[1] = ast.BinOp(call.args[1], ast.Mult(), ast.Constant(2))
                stores += 1
            elif (name := getattr(call.func, "id", "")) in functions:
                copies[name] = helper = ast.parse(ast.unparse(functions[name])).body[0]
                helper.name = call.func.id = f"wrong_{name}"
                stores += spoil(helper)
        return stores

    assert spoil(functions[kernel.name]), f"{kernel} stores nothing"
    place = tree.body.index(functions[kernel.name])
    tree.body[place:place] = copies.values()
    path.write_text(ast.unparse(ast.fix_missing_locations(tree)))
    return root
