"""GPU architectures, in each of the ways that people write them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from ..core.errors import UsageError

_SPELLING = re.compile(r"(?:sm_?|compute_)?([1-9]\d?)\.?(\d)([af]?)(\+ptx)?")


@dataclass(frozen=True, order=True)
class Arch:
    major: int
    minor: int
    suffix: str = ""  # "a" and "f" unlock instructions that later GPUs lack
    ptx: bool = False  # whether a later GPU's driver can compile it

    def __str__(self) -> str:
        """The spelling of build.toml and metadata.json."""
        return f"{self.major}.{self.minor}{self.suffix}{'+PTX' * self.ptx}"

    @property
    def sm(self) -> str:
        return f"sm_{self.major}{self.minor}{self.suffix}"

    @property
    def flags(self) -> list[str]:
        virtual = self.sm.replace("sm", "compute")
        codes = [self.sm, virtual] if self.ptx else [self.sm]
        return [f"-gencode=arch={virtual},code={code}" for code in codes]


DEFAULT_ARCHS = (Arch(8, 0), Arch(8, 9), Arch(9, 0), Arch(10, 0, ptx=True))


def parse_archs(typed: str | Iterable[str]) -> tuple[Arch, ...]:
    """Sorted, and each once. A text may hold several, split by commas, semicolons or spaces."""
    text = typed if isinstance(typed, str) else " ".join(map(str, typed))
    has_ptx: dict[tuple[int, int, str], bool] = {}
    for word in re.findall(r"[^\s,;]+", text) or [text]:
        if not (match := _SPELLING.fullmatch(word.lower())):
            raise UsageError(
                f"{word!r} isn't a GPU architecture.", "Write it as sm_90, 9.0 or 9.0+PTX."
            )
        key = int(match[1]), int(match[2]), match[3]
        has_ptx[key] = has_ptx.get(key, False) or bool(match[4])
    return tuple(Arch(*key, ptx) for key, ptx in sorted(has_ptx.items()))
