"""Loading what was just published, in a new process with an empty cache."""

import json
import logging
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ..card import read_uses
from ..errors import KernelgenError
from .publish import Push
from .release import Release

log = logging.getLogger(__name__)

_SCRIPT = Path(__file__).with_name("first_user.py")
_TIMEOUT = 600
_PAUSES = (0, 2, 8)  # the loader retries nothing by itself
# Each of these would have the loader take something else, or not reach a private repo.
_OVERRIDES = {"LOCAL_KERNELS", "UNSTABLE_KERNELS_ALL_LATEST", "HF_HUB_DISABLE_IMPLICIT_TOKEN"}


def confirm_loads(pushed: Push, release: Release) -> None:
    log.info("Loading %s v%d from an empty cache", pushed.repo_id, pushed.version)
    layers = [use.layer for use in read_uses(release.card)]
    request = json.dumps([pushed.repo_id, pushed.version, pushed.commit, release.variants, layers])
    for pause in _PAUSES:
        time.sleep(pause)
        loaded, said = _run(request)
        if loaded:
            if said not in release.variants:
                log.warning("This machine is given %s, built elsewhere: fetched, not run.", said)
            return
    raise KernelgenError(
        f"{pushed.url} is published, but it didn't load from an empty cache:\n{said}",
        "If the Hub was out of reach, run the same command again.",
    )


def _run(request: str) -> tuple[bool, str]:
    """Whether it loaded, and the variant or else the end of the error."""
    with tempfile.TemporaryDirectory() as cache:
        env = {name: value for name, value in os.environ.items() if name not in _OVERRIDES}
        env |= {"HF_HUB_CACHE": cache, "KERNELS_CACHE": cache}
        try:
            child = subprocess.run(
                [sys.executable, "-P", _SCRIPT, request],
                env=env,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_TIMEOUT,
            )
        except subprocess.TimeoutExpired:
            return False, f"it took more than {_TIMEOUT} s"
    if child.returncode == 0:
        return True, child.stdout.splitlines()[-1]
    return False, "\n".join(child.stderr.strip().splitlines()[-3:])
