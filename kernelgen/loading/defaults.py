"""Keeping Transformers' own Hub kernels beside a local package, which inherits no mapping."""

import logging
from typing import Any

from huggingface_hub.utils import httpx
from torch import nn
from transformers.integrations.hub_kernels import get_kernel_mapping_transformers

from ..core.errors import one_line
from ..model.hub_defaults import any_repo, major_defaults

log = logging.getLogger(__name__)


def loadable_defaults(model: nn.Module, device: str) -> dict[str, Any]:
    """The default mapping's entries that matter to `model`, less those that can't be fetched."""
    mapping, failed = {}, set()
    for name, repo_id in major_defaults(model).items():
        entry = get_kernel_mapping_transformers()[name]
        try:
            if device in entry and repo_id not in failed:
                any_repo(entry[device]).load()
        except (OSError, ValueError, ImportError, httpx.HTTPError) as error:
            failed.add(repo_id)
            log.warning(
                "%s didn't load, so its layers run their far slower PyTorch code: %s",
                *(repo_id, one_line(error)),
            )
        if repo_id not in failed:
            mapping[name] = entry
    return mapping
