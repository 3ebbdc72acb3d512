"""Loading what was just published, in a new process with an empty cache."""

import logging
import tempfile
import time

from ..core.card import read_uses
from ..core.errors import KernelgenError
from ..core.processes import ChildFailed, call_in_child
from . import first_user
from .publish import Push
from .release import Release

log = logging.getLogger(__name__)

_TIMEOUT = 600
_PAUSES = (0, 2, 8)  # seconds before each try, because the loader never retries
# Each of these would make the loader take another package, or fail to reach a private repo.
_UNSET = ("LOCAL_KERNELS", "UNSTABLE_KERNELS_ALL_LATEST", "HF_HUB_DISABLE_IMPLICIT_TOKEN")


def confirm_loads(pushed: Push, release: Release) -> None:
    log.info("Loading %s v%d from an empty cache", pushed.repo_id, pushed.version)
    for pause in _PAUSES:
        time.sleep(pause)
        try:
            variant = _load_from_empty_cache(pushed, release)
        except ChildFailed as failure:
            why = f"it took more than {_TIMEOUT} s" if failure.timed_out else failure.last_lines(3)
        except KernelgenError as error:
            why = error.message
        else:
            if variant is None:
                log.warning("The loader sees every variant, but none is for this machine.")
            elif variant not in release.variants:
                log.warning(
                    "The loader picks %s here, which was built elsewhere: fetched, not run.",
                    variant,
                )
            return
    raise KernelgenError(
        f"{pushed.url} is published, but it didn't load from an empty cache:\n{why}",
        "If the Hub was out of reach, run the same command again.",
    )


def _load_from_empty_cache(pushed: Push, release: Release) -> str | None:
    layers = [use.layer for use in read_uses(release.card)]
    with tempfile.TemporaryDirectory() as cache:
        return call_in_child(
            first_user.load,
            *(pushed.repo_id, pushed.version, pushed.commit, release.variants, layers),
            environment={**dict.fromkeys(_UNSET), "HF_HUB_CACHE": cache, "KERNELS_CACHE": cache},
            timeout=_TIMEOUT,
        )
