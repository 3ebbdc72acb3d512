"""What is known of a model: structure from its skeleton, behaviour from its twin."""

import re
import shlex
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from torch import nn

from ..errors import UsageError, suggest
from ..model import Call, ModelSource, Skeleton, Twin, build_skeleton, build_twin, watch
from .names import folded


@dataclass(frozen=True)
class Facts:
    source: ModelSource
    typed: str | None = None  # the model as the user named it, for commands that we suggest

    @cached_property
    def skeleton(self) -> Skeleton:
        return build_skeleton(self.source)

    @cached_property
    def twin(self) -> Twin:
        return build_twin(self.source)

    @cached_property
    def calls(self) -> tuple[Call, ...]:
        return watch(self.twin)

    @cached_property
    def modules(self) -> dict[str, nn.Module]:
        """The true model's modules, by path."""
        found = self.skeleton.model.named_modules(remove_duplicate=False)
        return {path: module for path, module in found if path}

    @cached_property
    def paths_by_class(self) -> dict[type, list[str]]:
        """Classes that the twin runs come first, then those with the most instances."""
        paths: dict[type, list[str]] = defaultdict(list)
        for path, module in self.modules.items():
            paths[type(module)].append(path)
        running = {type(call.module) for call in self.calls}
        return dict(sorted(paths.items(), key=lambda kv: (kv[0] not in running, -len(kv[1]))))

    @property
    def model_type(self) -> str:
        return self.source.config.model_type

    @property
    def quantised(self) -> bool:
        config = self.source.config
        parts = (config, config.get_text_config())
        return any(getattr(part, "quantization_config", None) for part in parts)

    def calls_of(self, cls: type) -> list[Call]:
        return [call for call in self.calls if type(call.module) is cls]

    def find_class(self, typed: str) -> type:
        """The class that `typed` names in full, or the only one whose name ends so."""
        wanted = folded(typed)
        exact = [cls for cls in self.paths_by_class if folded(cls.__name__) == wanted]
        found = exact or [c for c in self.paths_by_class if folded(c.__name__).endswith(wanted)]
        if not found:
            names = [cls.__name__ for cls in self.paths_by_class]
            raise UsageError(f"{self.model_type} has no class {typed}.", suggest(typed, names))
        if len(found) > 1:
            names = [cls.__name__ for cls in found]
            raise UsageError(
                f"{typed} could be any of several classes in {self.model_type}.",
                f"Choose from: {', '.join(names)}.",
            )
        return found[0]

    def classes_caught(self, key: str) -> list[type]:
        """The model's classes that a Layout under this key would replace."""
        return [cls for cls in self.paths_by_class if re.search(key, cls.__name__)]

    def key_for(self, cls: type, *shorter: str) -> str:
        """The first key that catches this class alone: Transformers takes keys as regexes."""
        keys = [*shorter, cls.__name__]
        return next((k for k in keys if self.classes_caught(k) == [cls]), f"^{cls.__name__}$")

    def command(self, *words: str) -> str:
        model = ["--model", self.typed] if self.typed else []
        return shlex.join(["kernelgen", *words, *model])

    @property
    def scan_command(self) -> str:
        return shlex.join(["kernelgen", "scan", self.typed or self.model_type])


def pattern_of(path: str) -> str:
    """`model.layers.*.mlp` for `model.layers.3.mlp`."""
    return ".".join("*" if part.isdigit() else part for part in path.split("."))


def is_torch_class(cls: type) -> bool:
    return cls.__module__.startswith("torch.")
