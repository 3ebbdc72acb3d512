"""The symbols and library versions that a binary needs, read from its ELF tables."""

import re
from collections.abc import Iterable
from pathlib import Path

from ..core.errors import KernelgenError
from .toolchain import run

# The newest symbol versions of manylinux_2_28, which the Hub asks for.
_NEWEST = {"GLIBC": (2, 28), "GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11), "GCC": (7, 0, 0)}

_STABLE_SYMBOL = r"(aoti_)?torch_\w+"
_TORCH_SYMBOL = r"[^(]*\b(at|c10|caffe2|torch)::.*"  # in the name, not in the parameters

OLDER_TOOLCHAIN = (
    "Build with a toolchain that targets it: install conda-forge's gxx_linux-64=13 and "
    "sysroot_linux-64=2.28, and set CXX to its x86_64-conda-linux-gnu-g++; "
    "or build in the manylinux_2_28 image."
)


def too_new(binary: Path) -> list[str]:
    """The symbol versions that `binary` needs and manylinux_2_28 lacks."""
    needs = run(["readelf", "--version-info", "--wide", binary]).partition("Version needs")[2]
    return sorted({name for name in re.findall(r"Name: (\S+)", needs) if is_too_new(name)})


def is_too_new(version: str) -> bool:
    library, _, number = version.partition("_")
    if library not in _NEWEST:
        return False
    if not re.fullmatch(r"\d+(\.\d+)*", number):  # a feature, such as GLIBC_ABI_DT_RELR
        return library == "GLIBC"
    return tuple(map(int, number.split("."))) > _NEWEST[library]


def portability_problem(variant: Path) -> str | None:
    needs = sorted({version for binary in variant.glob("*.so") for version in too_new(binary)})
    if not needs:
        return None
    return (
        f"{variant.name} needs {', '.join(needs)}, which manylinux_2_28 lacks, "
        "so it won't load on older systems."
    )


def require_portable(root: Path, variants: Iterable[str]) -> None:
    for variant in variants:
        if problem := portability_problem(root / "build" / variant):
            raise KernelgenError(
                problem, f"{OLDER_TOOLCHAIN}\nTo publish it as it is, pass --allow-unportable."
            )


def unresolved_symbols(binary: Path, *, stable: bool = True) -> list[str]:
    """The symbols that no linked library defines, other than those that Torch will."""
    torchs = _STABLE_SYMBOL if stable else f"{_STABLE_SYMBOL}|{_TORCH_SYMBOL}"
    table = run(["readelf", "--dyn-syms", "--wide", "--demangle", binary])
    undefined = re.findall(r"GLOBAL +\w+ +UND (.+)", table)
    return [name for name in undefined if "@" not in name and not re.fullmatch(torchs, name)]
