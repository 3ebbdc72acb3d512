"""How long kernelgen waits for a silent Hub. Left alone, `huggingface_hub` waits forever."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from huggingface_hub.utils import httpx

from ..compat.hub_client import wrapping_requests, xet_without_retries
from ..core.errors import KernelgenError

# Seconds without a byte. A slow transfer that keeps moving has no limit.
READ_SILENCE = 20
WRITE_SILENCE = 120  # the Hub processes a commit before it answers


class Silence(KernelgenError):
    """A request timed out. Not an `httpx` error, which the client would retry for minutes."""


@contextmanager
def time_limits() -> Iterator[None]:
    with wrapping_requests(_send_with_limit), xet_without_retries(WRITE_SILENCE):
        yield


def _send_with_limit(
    send: Callable[..., httpx.Response], request: httpx.Request, **options: object
) -> httpx.Response:
    limit = READ_SILENCE if request.method in ("GET", "HEAD") else WRITE_SILENCE
    own = request.extensions["timeout"]  # a download has one, which may be shorter
    limits = request.extensions["timeout"] = {key: min(own[key] or limit, limit) for key in own}
    try:
        return send(request, **options)
    except httpx.TimeoutException:
        raise Silence(f"the Hub was silent for {limits['read']:g} s") from None
