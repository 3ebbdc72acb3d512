"""build.toml as a whole. kernel-builder reads it too, so each key is honoured or refused."""

import re
from dataclasses import dataclass
from typing import Any

from ..core.errors import UsageError, suggest
from ..core.project import Project, read_table
from ..core.toml_table import TomlTable

EDITION = 6
ELSEWHERE = "Build it with kernel-builder. `kernelgen check` and `bench` then take its build/."
DEVICES = ("cann", "cpu", "cuda", "metal", "neuron", "rocm", "tpu", "xpu")
# What a package can need at run time, unless `pyext` says otherwise.
_DATA_SUFFIXES = ("json", "pyi", "typed")

# For each table: the keys that kernelgen honours, and the others that kernel-builder knows.
_FOR_A_DEVICE = ("python-depends", "kernel-depends minver maxver")
_KEYS = {
    "general": (
        "name version edition license backends upstream source python-depends build-layout "
        "hub cuda neuron tpu xpu",
        "kernel-depends",
    ),
    "general.hub": ("repo-id branch", ""),
    **{f"general.{device}": _FOR_A_DEVICE for device in ("cuda", "neuron", "tpu", "xpu")},
    "torch-noarch": ("pyext", "cuda_capabilities rocm_archs"),
    "torch": ("src include cxx-flags stable-abi pyext", "minver maxver"),
    "kernel": (
        "language backend depends src include cxx-flags cuda-flags cuda-capabilities",
        "cuda-minver",
    ),
}
# Which versions a kernel-builder project can be compiled with. `require_versions` reads them.
_BOUNDS = "minver maxver cuda-minver"
_TABLES = {
    "triton": ("general torch-noarch", "torch kernel tvm-ffi"),
    "cuda": ("general torch kernel", "torch-noarch tvm-ffi"),
}


@dataclass(frozen=True)
class BuildSettings:
    """What build.toml says beyond the fields of `Project`."""

    tables: TomlTable
    data_suffixes: tuple[str, ...]
    branch: str | None

    def metadata(self, device: str) -> dict[str, Any]:
        """The entries that it adds to a variant's metadata.json."""
        general = self.tables.table("general")
        needs = [*general.texts("python-depends"), *general.table(device).texts("python-depends")]
        entries = {key: general.text(key) for key in ("upstream", "source")}
        return {key: value for key, value in {**entries, "python-depends": needs}.items() if value}


def read_settings(project: Project) -> BuildSettings:
    tables = read_table(project.root / "build.toml")
    if not project.generated:
        tables = TomlTable(_what_applies(tables), tables.file)
    if project.backend == "cuda" and not (project.generated or tables.values["kernel"]):
        raise UsageError(
            f"{project.name} has no CUDA kernel, and kernelgen compiles nothing else.", ELSEWHERE
        )
    _allow_only(tables, *_TABLES[project.backend])
    for name, (honoured, unsupported) in _KEYS.items():
        table = tables
        for part in name.split("."):
            table = table.table(part)
        for each in map(table.table, table.values) if name == "kernel" else [table]:
            _allow_only(each, honoured + f" {_BOUNDS}" * (not project.generated), unsupported)

    general = tables.table("general")
    if general.values.get("edition", EDITION) not in range(1, EDITION + 1):
        raise general.error("edition", f"kernelgen reads editions up to {EDITION}.")
    if general.text("build-layout") not in (None, "files"):
        raise general.error("build-layout", 'kernelgen builds only the layout "files".')
    if unknown := [device for device in project.devices if device not in DEVICES]:
        raise general.error("backends", suggest(unknown[0], DEVICES))
    framework = tables.table("torch" if project.backend == "cuda" else "torch-noarch")
    suffixes = framework.texts("pyext") if "pyext" in framework.values else _DATA_SUFFIXES
    return BuildSettings(
        tables,
        tuple(f".{suffix.lstrip('.')}" for suffix in suffixes),
        general.table("hub").text("branch"),
    )


def require_versions(project: Project, *, cuda: tuple[int, int], torch: tuple[int, int]) -> None:
    """Refuse a CUDA toolkit or a Torch that build.toml rules out."""
    tables = read_settings(project).tables
    general, kernels = tables.table("general").table("cuda"), tables.table("kernel")
    bounded = [(general, "CUDA", cuda), (tables.table("torch"), "Torch", torch)]
    bounded += [(kernels.table(name), "CUDA", cuda) for name in kernels.values]
    for table, tool, found in bounded:
        for key in filter(table.text, _BOUNDS.split()):
            if not (match := re.fullmatch(r"(\d+)(?:\.(\d+))?(\.\d+)?", str(table.text(key)))):
                raise table.error(key, 'Write a version, such as "12.8".')
            bound = int(match[1]), int(match[2] or 0)
            if found > bound if key == "maxver" else found < bound:
                fix = "This is {} {}.{}: build with a version that it allows.".format(tool, *found)
                raise table.error(key, fix)


def _allow_only(table: TomlTable, honoured: str, unsupported: str) -> None:
    for key in table.values:
        if key in unsupported.split() and key not in honoured.split():
            raise UsageError(
                f"{table.file}: kernelgen can't honour {table.place(key)} in this project.",
                "Remove it, or build the project with kernel-builder.",
            )
    table.allow_only(honoured.split())


def _what_applies(tables: TomlTable) -> dict[str, Any]:
    """A kernel-builder project's tables, less the parts that don't affect what is built here."""
    values, parent = tables.values, tables.table("kernel")
    if "torch" in values:
        kernels = {name: parent.table(name) for name in parent.values}
        for_cuda = {name: table.values for name, table in kernels.items() if is_cuda(table)}
        return {**values, "kernel": for_cuda}
    return {key: value for key, value in values.items() if key != "kernel" or parent.values}


def is_cuda(kernel: TomlTable) -> bool:
    """Editions before 6 give a kernel a `backend`, and not a `language`."""
    return kernel.text("language") == "cpp-cuda" or kernel.text("backend") == "cuda"
