"""From what a person types to a config and a model class. No weights are read."""

import copy
import json
import math
import os
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from ..core.commands import short_path
from ..core.errors import Refused, UsageError, one_line
from ..core.project import Project, StrPath, read_text
from . import defaults, hub_config
from .classes import custom_class, stock_class, types_by_class
from .config_limits import require_small_file, require_within_limits, too_deep
from .examples import EXAMPLES, read_examples
from .quiet import on_meta, quietly

DEFAULT_MODEL = "Qwen/Qwen3-0.6B"
DEFAULT_CONFIG = {
    "model_type": "qwen3",
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1_000_000},
    "tie_word_embeddings": True,
    "bos_token_id": 151643,
    "eos_token_id": 151645,
    "dtype": "bfloat16",
}
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
# These describe one machine, not the model. An implementation can also name a Hub kernel, whose
# code Transformers would run without asking.
_NOT_STORED = (
    "transformers_version",
    "_name_or_path",
    "name_or_path",
    "attn_implementation",
    "experts_implementation",
)


@dataclass(frozen=True)
class ModelSource:
    name: str  # as a card shows it: never a path on this machine
    config: PreTrainedConfig
    model_class: type[PreTrainedModel]
    auto_class: str
    checkpoint: str | None  # the Hub id or folder that may hold real weights
    examples: dict[str, Tensor] | None = None  # the user's inputs for it
    has_own_code: bool = False
    code_folder: str | None = None  # if that code is on this machine

    @property
    def options(self) -> tuple[str, ...]:
        """What a command on this model's project needs, to load it."""
        folder = ("--model", short_path(Path(self.code_folder))) if self.code_folder else ()
        return (*folder, *self.trust_option)

    @property
    def trust_option(self) -> tuple[str, ...]:
        return ("--trust-remote-code",) * self.has_own_code


def resolve_model(text: StrPath | None, *, trust_remote_code: bool = False) -> ModelSource:
    """The model meant by a type, a class, a Hub id or URL, a folder or a config file."""
    if text is None:
        return _source(DEFAULT_MODEL, DEFAULT_CONFIG)
    typed = os.fspath(text).strip()
    if not typed:
        raise UsageError("The model's name is empty.", hub_config.WAYS_TO_NAME)
    if hub_config.is_url(typed):
        return _from_hub(hub_config.repo_of_url(typed), trust_remote_code)

    # Not Path's own methods: they raise on an unknown user and on a name that is too long.
    path = Path(os.path.abspath(os.path.expanduser(typed)))  # noqa: PTH100, PTH111
    if os.path.isfile(path / hub_config.CONFIG):  # noqa: PTH113
        return _from_file(path / hub_config.CONFIG, trust_remote_code)
    types = {_folded(name): name for name in CONFIG_MAPPING}
    if isinstance(text, str) and (model_type := types.get(_folded(typed))):
        return from_type(model_type)
    classes = {_folded(name): (kind, name) for name, kind in types_by_class().items()}
    if isinstance(text, str) and _folded(typed) in classes:
        return from_type(*classes[_folded(typed)])
    if os.path.isfile(path):  # noqa: PTH113
        return _from_file(path, trust_remote_code)
    if os.path.isdir(path):  # noqa: PTH112
        raise UsageError(f"The folder {typed} has no {hub_config.CONFIG}.", hub_config.WAYS_TO_NAME)
    if not isinstance(text, str) or typed.startswith((".", "/", "~")) or typed.endswith(".json"):
        raise UsageError(f"There is no file or folder {typed}.", hub_config.WAYS_TO_NAME)

    close = [] if "/" in typed else get_close_matches(_folded(typed), types, n=1)
    hint = f"Did you mean the model type {types[close[0]]}?" if close else ""
    # Old Hub ids have no owner either, but a near miss of a model type is more likely a typo.
    if get_close_matches(_folded(typed), close, cutoff=0.8) and len(typed) <= len(close[0]) + 2:
        raise UsageError(f"Transformers has no model type {typed!r}.", hint)
    return _from_hub(typed.rstrip("/"), trust_remote_code, hint)


def project_model(
    project: Project | None, override: str | None = None, *, trust_remote_code: bool = False
) -> ModelSource:
    """The model named by `override`, else the one that `project` was written for."""
    if project is None or not project.generated:
        return resolve_model(override, trust_remote_code=trust_remote_code)
    if override is None:
        return _stored(project, trust_remote_code)
    source = resolve_model(override, trust_remote_code=trust_remote_code)
    has_examples = project.model_config.with_name(EXAMPLES).exists()
    if has_examples and read_text(project.model_config) == dump_config(source):
        return _with_examples_beside(source, project.model_config)
    return source


def own_model(project: Project, named: str | None, *, trust_remote_code: bool) -> ModelSource:
    """The model that `project` was written for. `named` can only say where its code is."""
    if named is None:
        return _stored(project, trust_remote_code)
    source = resolve_model(named, trust_remote_code=trust_remote_code)
    folder = Path(source.code_folder) if source.code_folder else None
    own = _stored(project, trust_remote_code, folder)
    if dump_config(own) != dump_config(source):
        raise UsageError(
            f"{project.name} is a project for {project.model}, not for {source.name}.",
            "Name that model or none, or start another project with --out.",
        )
    return own


def _stored(project: Project, trust: bool, code_folder: Path | None = None) -> ModelSource:
    values = _read(project.model_config)
    if project.has_own_code and not trust:  # Transformers may have other code for the same type
        raise _untrusted(project.model)
    source = _source(project.model, values, code_folder=code_folder, trust=trust)
    return _with_examples_beside(source, project.model_config)


def with_examples(source: ModelSource, path: StrPath) -> ModelSource:
    file = Path(os.fspath(path).strip()).expanduser()
    return replace(source, examples=read_examples(file, source.model_class))


def _with_examples_beside(source: ModelSource, config: Path) -> ModelSource:
    file = config.with_name(EXAMPLES)
    return with_examples(source, file) if file.exists() else source


def dump_config(source: ModelSource) -> str:
    """The config as JSON that is the same on every machine, and that `resolve_model` reads."""
    values = json.loads(source.config.to_json_string(use_diff=False), object_hook=_portable)
    return json.dumps(values, indent=2, sort_keys=True) + "\n"


def _portable(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in _NOT_STORED}


def _folded(name: str) -> str:
    return name.casefold().replace("-", "").replace("_", "")


def from_type(model_type: str, class_name: str | None = None) -> ModelSource:
    """The type's default config, for its usual class or for the one named."""
    named = {"architectures": [class_name]} if class_name else {}
    default = _source(model_type, {"model_type": model_type, **named})
    values = _decode(dump_config(default))
    completed = copy.deepcopy(values)
    changed = defaults.complete(completed, defaults.TO_BUILD) | defaults.divide_heads(completed)
    if changed and not _builds(default):
        values = completed
    defaults.complete(values, defaults.TO_RUN)
    defaults.add_attention(values)
    defaults.join_towers(values)
    return _source(model_type, values)


def _builds(source: ModelSource) -> bool:
    try:
        on_meta(source.model_class, source.config)
    except Exception:
        return False
    return True


def _from_hub(repo: str, trust: bool, hint: str = "") -> ModelSource:
    values = _read(hub_config.fetch_config(repo, hint=hint))
    if isinstance(auto_map := values.get("auto_map"), dict):
        # With its repo in each reference, a stored copy of the config still finds the code.
        for key, reference in auto_map.items():
            if isinstance(reference, str) and "--" not in reference:
                auto_map[key] = f"{repo}--{reference}"
    return _source(repo, values, checkpoint=repo, trust=trust)


def _from_file(path: Path, trust: bool) -> ModelSource:
    folder = path.parent
    is_folders = path.name == hub_config.CONFIG
    has_weights = is_folders and any(any(folder.glob(pattern)) for pattern in _WEIGHTS)
    source = _source(
        folder.name if is_folders else path.stem,
        _read(path),
        checkpoint=str(folder) if has_weights else None,
        code_folder=folder,
        trust=trust,
    )
    return _with_examples_beside(source, path) if is_folders else source


def _decode(text: str) -> Any:
    def decode(values: dict[str, Any]) -> Any:
        # Transformers writes infinity as {"__float__": "Infinity"}.
        special = {"Infinity": math.inf, "-Infinity": -math.inf, "NaN": math.nan}
        return special.get(str(values.get("__float__")), _portable(values))

    return json.loads(text, object_hook=decode)


def _read(path: Path) -> dict[str, Any]:
    if path.suffix.lower() != ".json":
        raise UsageError(f"{path} isn't a .json file.", "Name the model's folder or its config.")
    if path.is_file():
        require_small_file(path, path.stat().st_size)
    try:
        values = _decode(read_text(path))
    except RecursionError:
        raise too_deep(path) from None
    except ValueError as error:
        raise UsageError(f"{path} isn't valid JSON: {error}.", "Fix that line.") from None
    if not isinstance(values, dict) or not isinstance(values.get("model_type"), str):
        raise UsageError(
            f"{path} has no model_type, so it isn't the config of a Transformers model.",
            f"Name the model's {hub_config.CONFIG}.",
        )
    return values


def _source(
    name: str,
    values: dict[str, Any],
    *,
    checkpoint: str | None = None,
    code_folder: Path | None = None,
    trust: bool = False,
) -> ModelSource:
    require_within_limits(name, values)
    model_type, auto_map = values["model_type"], values.get("auto_map") or {}
    if not isinstance(auto_map, dict):
        raise UsageError(f"The auto_map in the config of {name} isn't a table.", "Fix the config.")
    if model_type == "mistral" and "layer_types" in values:
        model_type = "ministral"  # as AutoConfig reads it
    own_auto_class = custom_class(auto_map, values.get("architectures") or [])
    if own_auto_class and trust:
        auto_class = own_auto_class
        model_class = _import_custom(name, auto_map[auto_class], code_folder)
        if "AutoConfig" in auto_map:
            config_class = _import_custom(name, auto_map["AutoConfig"], code_folder)
        else:
            config_class = model_class.config_class
        config = _config(name, config_class, values)
    elif model_type in CONFIG_MAPPING:
        config = _config(name, CONFIG_MAPPING[model_type], values)
        model_class, auto_class = stock_class(config)
    elif own_auto_class:
        raise _untrusted(name)
    else:
        close = get_close_matches(model_type, list(CONFIG_MAPPING), n=1, cutoff=0.8)
        raise UsageError(
            f"{name} has the model type {model_type!r}, which this Transformers doesn't know.",
            f"Did you mean {close[0]}? If not, upgrade it." if close else "Upgrade Transformers.",
        )
    config.architectures = [model_class.__name__]
    source = ModelSource(name, config, model_class, auto_class, checkpoint)
    if own_auto_class and trust:
        is_here = "--" not in auto_map[auto_class]
        return replace(source, has_own_code=True, code_folder=str(code_folder) if is_here else None)
    return source


def _untrusted(name: str) -> UsageError:
    return UsageError(
        f"{name} is defined by its own code, which kernelgen would have to run.",
        "Read that code, and if you trust it, pass --trust-remote-code.",
    )


def _config(name: str, config_class: Any, values: dict[str, Any]) -> PreTrainedConfig:
    fields = copy.deepcopy(values)  # a config keeps and edits what it is given
    del fields["model_type"]
    try:
        with quietly():
            return config_class.from_dict(fields)
    except Exception as error:
        raise Refused(
            f"Transformers rejects the config of {name} ({one_line(error.__cause__ or error)}).",
            "Fix the config."
            if fields.keys() - {"architectures"}
            else "Name a checkpoint of this type instead.",
        ) from error


def _import_custom(name: str, reference: str, folder: Path | None) -> Any:
    if "--" not in reference and folder is None:
        raise UsageError(
            f"The code of {name} is in the model's folder, which a project doesn't record.",
            "Name that folder with --model.",
        )
    try:
        return get_class_from_dynamic_module(reference, folder or name)
    except Exception as error:
        raise Refused(
            f"Can't import {reference} for {name} ({one_line(error)}).",
            "Check that the model's code is there, and works with this version of Transformers.",
        ) from error
