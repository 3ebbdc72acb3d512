"""Which of the Hub's failures are tried again, and what the rest mean to the user."""

import logging
import time
from collections.abc import Callable
from email.utils import mktime_tz, parsedate_tz
from json import JSONDecodeError
from typing import TypeVar

from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
from huggingface_hub.utils import httpx, parse_ratelimit_headers

from ..errors import KernelgenError, UsageError, one_line

log = logging.getLogger(__name__)
T = TypeVar("T")

PAUSES = (1, 2, 4, 8, 16)  # seconds before each retry
LONGEST_PAUSE = 300
LOG_IN = "Run `hf auth login`, or set HF_TOKEN (which wins), to give a token that can write."
_TRANSIENT = {408, 429, 500, 502, 503, 504}
_AGAIN = "Run the same command again: it finishes whatever is left."


class HubError(KernelgenError):
    """The Hub said no, or couldn't be reached."""

    def __init__(self, message: str, fix: str, status: int | None = None) -> None:
        super().__init__(message, fix)
        self.status = status


class Conflict(KernelgenError):
    """A branch moved after it was read."""

    def __init__(self, repo_id: str, branch: str) -> None:
        super().__init__(
            f"Someone else pushed to {branch} of {repo_id} in between. Their push stands.",
            "Bring their change into your sources, then push again.",
        )


def retrying(
    doing: str,
    call: Callable[[], T],
    *,
    forbidden: str = "Use a token that may read the repo.",
    landed: Callable[[], T | None] = lambda: None,
) -> T:
    """`call()`, with a few more tries while the Hub is busy or out of reach.

    A write may land though its answer is lost, so `landed` looks for it before each retry.
    `forbidden` is the fix for a 403.
    """
    pauses = iter(PAUSES)
    while True:
        try:
            return call()
        # The client wraps failures in each of these; a proxy's HTML page is a JSONDecodeError.
        except (httpx.HTTPError, OSError, RuntimeError, ValueError) as error:
            cause = _root_cause(error)
            if not _is_transient(cause):
                raise _refusal(doing, error, cause, forbidden) from error
            pause, asked = next(pauses, None), _pause_asked_for(cause)
            if pause is None or asked > LONGEST_PAUSE:
                wait = f"The Hub asks for {asked} s of rest. " if asked else ""
                raise HubError(
                    f"Couldn't {doing}: {_describe(cause)}.", wait + _AGAIN, _status(cause)
                ) from error
            pause = max(pause, asked)
            log.warning("Couldn't %s: %s. Trying again in %d s.", doing, _describe(cause), pause)
        time.sleep(pause)
        if (result := landed()) is not None:
            return result


def _root_cause(error: BaseException) -> BaseException:
    """The answer or the lost connection behind `error`, or else `error` itself."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, HfHubHTTPError | httpx.TransportError | OfflineModeIsEnabled):
            return cause
        cause = cause.__cause__
    return error


def _status(cause: BaseException) -> int | None:
    return cause.response.status_code if isinstance(cause, HfHubHTTPError) else None


def _is_transient(cause: BaseException) -> bool:
    lost = httpx.NetworkError | httpx.TimeoutException | httpx.RemoteProtocolError
    return isinstance(cause, lost | JSONDecodeError) or _status(cause) in _TRANSIENT


def _pause_asked_for(cause: BaseException) -> int:
    if not isinstance(cause, HfHubHTTPError):
        return 0
    headers = cause.response.headers
    asked = headers.get("Retry-After", "").strip()
    if asked.isdecimal():
        return int(asked)
    if date := parsedate_tz(asked):
        return max(0, mktime_tz(date) - int(time.time()))
    limit = parse_ratelimit_headers(headers)
    return limit.reset_in_seconds if limit and limit.remaining == 0 else 0


def _describe(cause: BaseException) -> str:
    if isinstance(cause, HfHubHTTPError):
        said = " ".join((cause.server_message or cause.response.reason_phrase).split())
        return f"the Hub answered {cause.response.status_code} ({said[:300]})"
    if isinstance(cause, JSONDecodeError):
        return "a gateway's error page came in place of the Hub's answer"
    if isinstance(cause, httpx.TransportError):
        return f"the connection to the Hub failed ({one_line(cause)})"
    return " ".join(str(cause).split())[:300].rstrip(".")


def _refusal(
    doing: str, error: BaseException, cause: BaseException, forbidden: str
) -> KernelgenError:
    if isinstance(cause, OfflineModeIsEnabled):
        return UsageError(f"Can't {doing} in offline mode.", "Unset HF_HUB_OFFLINE.")
    status = _status(cause)
    if status == 401:
        fix = LOG_IN
    elif str(error).startswith("Invalid metadata in README.md"):
        fix = "Mend the front matter of CARD.md."
    elif isinstance(error, RuntimeError):
        fix = f"A large file was refused: check the owner's storage quota on the Hub. {_AGAIN}"
    else:
        fix = forbidden if status == 403 else _AGAIN
    return HubError(f"Couldn't {doing}: {_describe(cause)}.", fix, status)
