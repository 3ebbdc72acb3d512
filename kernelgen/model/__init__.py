"""The user's model: its config, its true-size skeleton, and a small twin that can be run."""

from .calls import Call, watch
from .examples import EXAMPLES, dump_examples
from .feed import main_output
from .skeleton import Skeleton, build_skeleton
from .source import ModelSource, dump_config, own_model, project_model, resolve_model, with_examples
from .twin import Twin, build_twin

__all__ = [
    "EXAMPLES",
    "Call",
    "ModelSource",
    "Skeleton",
    "Twin",
    "build_skeleton",
    "build_twin",
    "dump_config",
    "dump_examples",
    "main_output",
    "own_model",
    "project_model",
    "resolve_model",
    "watch",
    "with_examples",
]
