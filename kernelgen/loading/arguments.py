"""Which model `from_pretrained` will build from its arguments, found before any weight is read."""

import copy
import os
from collections.abc import Mapping
from typing import Any

from transformers import AutoConfig, PreTrainedConfig
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from ..core.errors import UsageError, one_line
from ..core.project import StrPath
from ..model import ModelSource, hub_config, resolve_model
from ..model.classes import custom_class, stock_class
from ..model.config_limits import require_within_limits
from ..model.quiet import quietly

# These say where the model's files are.
_LOOKUP = {
    *("revision", "code_revision", "subfolder", "gguf_file"),
    *("cache_dir", "force_download", "local_files_only", "proxies", "token"),
}
PLACEMENT = ("device_map", "device_mesh", "distributed_config", "tp_plan", "tp_size")
# These say how it is stored, placed and run. Any other argument may override a config field.
_NOT_THE_MATHS = {
    *("config", "state_dict", "generation_config", "trust_remote_code"),
    *("dtype", "torch_dtype", "quantization_config", "fusion_config"),
    *PLACEMENT,
    *("attn_implementation", "experts_implementation"),
}


def model_to_load(model: StrPath | None, arguments: Mapping[str, Any]) -> ModelSource:
    """The class and config that Transformers will use, with every override applied."""
    trusted, given = bool(arguments.get("trust_remote_code")), arguments.get("config")
    lookup = {key: value for key, value in arguments.items() if key in _LOOKUP}
    if lookup or given is not None:
        checkpoint = None if model is None else _checkpoint(model)
        name = checkpoint or "this config"
    else:  # the usual case, which has the better errors
        found = resolve_model(model, trust_remote_code=trusted)
        name, checkpoint = found.name, found.checkpoint
    if checkpoint is None and "state_dict" not in arguments:
        raise UsageError(f"{model} has no weights.", "Name a Hub id, or a checkpoint's folder.")

    overrides = {key: value for key, value in arguments.items() if key not in _NOT_THE_MATHS}
    try:
        with quietly():
            if isinstance(given, PreTrainedConfig):
                require_within_limits(name, given.to_dict())
                config = copy.deepcopy(given)
            else:
                where = given or checkpoint
                values, _ = PreTrainedConfig.get_config_dict(where, **lookup)
                require_within_limits(name, values | overrides)
                config = AutoConfig.from_pretrained(where, trust_remote_code=trusted, **overrides)
            auto_map = getattr(config, "auto_map", None) or {}
            if trusted and (auto_class := custom_class(auto_map, config.architectures or [])):
                home = checkpoint or config.name_or_path
                model_class = get_class_from_dynamic_module(auto_map[auto_class], home, **lookup)
            else:
                model_class, auto_class = stock_class(config)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"Transformers can't load the config of {name} ({one_line(error)}).",
            "Check the model's name, and the arguments that say where it is.",
        ) from error
    config.architectures = [model_class.__name__]
    # These only choose what is returned, and a twin can't be saved with some of them.
    config.update({"output_attentions": False, "output_hidden_states": False, "return_dict": True})
    return ModelSource(name, config, model_class, auto_class, checkpoint)


def _checkpoint(model: StrPath) -> str:
    typed = os.fspath(model).strip()
    if hub_config.is_url(typed):
        return hub_config.repo_of_url(typed)
    return os.path.expanduser(typed).removesuffix(f"{os.sep}{hub_config.CONFIG}")  # noqa: PTH111
