"""A model's structure, read from its skeleton, and its behaviour, observed on its twin."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from torch import nn

from ..core.commands import command
from ..core.errors import UsageError, suggest
from ..core.origin import refuse_a_model
from ..core.project import Project
from ..model import Call, ModelSource, Skeleton, Twin, build_skeleton, build_twin, own_model, watch
from ..model.original import Originals
from .formats import Stored, parse_formats, stored_in
from .names import folded

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Facts:
    source: ModelSource
    typed: str | None = None  # the model as the user named it, for commands that we suggest
    typed_inputs: str | None = None

    @cached_property
    def skeleton(self) -> Skeleton:
        return build_skeleton(self.source)

    @cached_property
    def twin(self) -> Twin:
        twin = build_twin(self.source)
        if twin.idle:
            log.warning(
                "Nothing runs %s, so no kernel is tried there. To cover it, give example inputs "
                "with --inputs.",
                " or ".join(twin.idle),
            )
        return twin

    @cached_property
    def calls(self) -> tuple[Call, ...]:
        return watch(self.twin)

    @cached_property
    def main_calls(self) -> tuple[Call, ...]:
        """`calls` without those of a tower, which runs only when an image or a clip is given."""
        feed = self.twin.feed
        return watch(self.twin, media=False) if feed.media and not feed.needs_media else self.calls

    @cached_property
    def modules(self) -> dict[str, nn.Module]:
        """The full-size model's modules, by path."""
        found = self.skeleton.model.named_modules(remove_duplicate=False)
        return {path: module for path, module in found if path}

    @cached_property
    def paths_by_class(self) -> dict[type, list[str]]:
        """The text model's classes, a tower's, then those that never run: most instances first."""
        paths: dict[type, list[str]] = defaultdict(list)
        for path, module in self.modules.items():
            paths[type(module)].append(path)
        runs = [{type(call.module) for call in calls} for calls in (self.main_calls, self.calls)]
        order = sorted(paths, key=lambda cls: (*(cls not in run for run in runs), -len(paths[cls])))
        return {cls: paths[cls] for cls in order}

    @property
    def model_type(self) -> str:
        return self.source.config.model_type

    @property
    def trial(self) -> str:
        """What a kernel is tried on."""
        return f"a twin of {self.source.name}"

    @property
    def quantised(self) -> bool:
        return any(self.stored)

    @cached_property
    def stored(self) -> Stored:
        return stored_in(self.source.config)

    def formats(self, asked: Iterable[str]) -> tuple[str, ...]:
        """Those that a package reads: the checkpoint's own, and any that were asked for."""
        return parse_formats([*self.stored.formats, *asked])

    def calls_of(self, cls: type) -> list[Call]:
        return [call for call in self.calls if type(call.module) is cls]

    def find_class(self, typed: str) -> type:
        """The class that `typed` names in full, or the only one whose name ends with it."""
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
        """The first key that matches only this class. Transformers treats keys as regexes."""
        keys = [*shorter, cls.__name__]
        return next((k for k in keys if self.classes_caught(k) == [cls]), f"^{cls.__name__}$")

    def command(self, *words: str) -> str:
        model = ["--model", self.typed] if self.typed else []
        return command(*words, *model, *self._options)

    @property
    def scan_command(self) -> str:
        return command("scan", self.typed or self.model_type, *self._options)

    @property
    def _options(self) -> list[str]:
        inputs = ["--inputs", self.typed_inputs] if self.typed_inputs else []
        return [*inputs, *self.source.trust_option]


@dataclass(frozen=True)
class NoModel(Facts):
    """For kernels that come from `--from`. Each request brings its own code and example."""

    source: Originals  # type: ignore[assignment]

    @cached_property
    def modules(self) -> dict[str, nn.Module]:
        return {}

    @cached_property
    def paths_by_class(self) -> dict[type, list[str]]:
        return {}

    @property
    def model_type(self) -> str:
        return self.source.name

    @property
    def trial(self) -> str:
        return "the example"


def facts_of(project: Project, typed: str | None, *, trust_remote_code: bool) -> Facts:
    """Of what `project` was written for. `typed` can only say where a model's code is."""
    if project.has_model:
        return Facts(own_model(project, typed, trust_remote_code=trust_remote_code), typed)
    refuse_a_model(project, typed)
    return NoModel(Originals(project.model, project))


def pattern_of(path: str) -> str:
    """`model.layers.*.mlp` for `model.layers.3.mlp`."""
    return ".".join("*" if part.isdigit() else part for part in path.split("."))


def is_torch_class(cls: type) -> bool:
    return cls.__module__.startswith("torch.")
