"""The user's model: its config, its true-size skeleton, and a small twin that can be run."""

from .calls import Call, watch
from .skeleton import Skeleton, build_skeleton
from .source import ModelSource, dump_config, project_model, resolve_model
from .twin import Twin, build_twin, main_output

__all__ = [
    "Call",
    "ModelSource",
    "Skeleton",
    "Twin",
    "build_skeleton",
    "build_twin",
    "dump_config",
    "main_output",
    "project_model",
    "resolve_model",
    "watch",
]
