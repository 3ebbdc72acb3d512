"""The one way to call the Hub: with time limits, retries, and errors that say what to do."""

import logging
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from json import JSONDecodeError
from typing import TypeVar

from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
from huggingface_hub.utils import httpx, parse_ratelimit_headers

from ..core.errors import KernelgenError, UsageError, one_line
from .time_limits import WRITE_SILENCE, Silence, time_limits

log = logging.getLogger(__name__)
T = TypeVar("T")

PAUSES = (1, 2, 4, 8, 16)  # seconds before each retry
LONGEST_PAUSE = 300
MOST_SILENCES = 2  # each one has already cost a whole time limit
LOG_IN = "Run `hf auth login`, or set HF_TOKEN (which wins), to give a token that can write."
_TRANSIENT = {408, 429, 500, 502, 503, 504}
_AGAIN = "Run the same command again: it finishes whatever is left."
# Xet, which moves large files, raises built-in exceptions with the response only in their text.
_XET_STATUS = re.compile(r"HTTP status \w+ error \((\d{3}) ?([^)]*)\)")
_XET_NO_RESPONSE = re.compile(r"error sending request|error decoding response|timed out")


class HubError(KernelgenError):
    """The Hub refused a request, or couldn't be reached."""

    def __init__(self, message: str, fix: str, status: int | None = None) -> None:
        super().__init__(message, fix)
        self.status = status


class Unreachable(HubError):
    """The Hub is down, busy or silent, or there is no network."""


class Conflict(KernelgenError):
    """A branch moved after it was read."""

    def __init__(self, repo_id: str, branch: str) -> None:
        super().__init__(
            f"Someone else pushed to {branch} of {repo_id} in between. Their push stands.",
            "Bring their change into your sources, then push again.",
        )


@dataclass(frozen=True)
class _Failure:
    """What went wrong with one try, whichever library reported it."""

    text: str
    status: int | None = None
    lost: bool = False  # no response came from the Hub
    silent: bool = False  # and that took a whole time limit
    pause: int = 0  # the seconds that the Hub asks us to wait


def retrying(
    doing: str,
    call: Callable[[], T],
    *,
    forbidden: str = "Use a token that may read the repo.",
    landed: Callable[[], T | None] = lambda: None,
    once: bool = False,
) -> T:
    """`call()`, with a few more tries while the Hub is busy or out of reach, unless `once`.

    A write can succeed even if its response is lost, so `landed` looks for it before each retry.
    `forbidden` is the fix for a 403.
    """
    pauses, silences = iter(() if once else PAUSES), 0
    while True:
        began = time.monotonic()
        try:
            with time_limits():
                return call()
        # The client wraps failures in each of these; a proxy's HTML page is a JSONDecodeError.
        except (httpx.HTTPError, OSError, RuntimeError, ValueError, Silence) as error:
            failure = _read(root_cause(error), time.monotonic() - began)
            message = f"Couldn't {doing}: {failure.text}."
            if isinstance(root_cause(error), OfflineModeIsEnabled):
                refusal = f"Can't {doing} in offline mode."
                raise UsageError(refusal, "Unset HF_HUB_OFFLINE.") from error
            if not (failure.lost or failure.status in _TRANSIENT):
                raise HubError(message, _fix(error, failure, forbidden), failure.status) from error
            pause, silences = next(pauses, None), silences + failure.silent
            if pause is None or failure.pause > LONGEST_PAUSE or silences == MOST_SILENCES:
                wait = f"The Hub asks you to wait {failure.pause} s. " if failure.pause else ""
                raise Unreachable(message, wait + _AGAIN, failure.status) from error
            pause = max(pause, failure.pause)
            log.warning("%s Trying again in %d s.", message, pause)
        time.sleep(pause)
        if (result := landed()) is not None:
            return result


def root_cause(error: BaseException) -> BaseException:
    """The HTTP response or the lost connection behind `error`, or else its innermost cause."""
    telling = HfHubHTTPError | httpx.TransportError | OfflineModeIsEnabled
    while error.__cause__ and not isinstance(error, telling):
        error = error.__cause__
    return error


def _read(cause: BaseException, seconds: float) -> _Failure:
    if isinstance(cause, HfHubHTTPError):
        response = cause.response
        said = " ".join((cause.server_message or response.reason_phrase).split())
        text = f"the Hub answered {response.status_code} ({said[:300]})"
        return _Failure(text, response.status_code, pause=_pause_asked_for(response.headers))
    if isinstance(cause, Silence):
        return _Failure(cause.message, lost=True, silent=True)
    if isinstance(cause, JSONDecodeError):
        return _Failure("a gateway's error page came in place of the Hub's answer", lost=True)
    if isinstance(cause, httpx.TransportError):
        silent = isinstance(cause, httpx.TimeoutException)  # in the middle of a download
        lost = silent or isinstance(cause, httpx.NetworkError | httpx.RemoteProtocolError)
        return _Failure(f"the connection to the Hub failed ({one_line(cause)})", None, lost, silent)
    # Xet's own text isn't quoted, because it can hold a signed URL.
    if answer := _XET_STATUS.search(str(cause)):
        return _Failure(f"the Hub answered {answer[1]} ({answer[2]})", int(answer[1]))
    if _XET_NO_RESPONSE.search(str(cause)):
        silent = seconds >= WRITE_SILENCE
        return _Failure("the Hub's storage for large files didn't answer", None, True, silent)
    return _Failure(" ".join(str(cause).split())[:300].rstrip("."))


def _pause_asked_for(headers: httpx.Headers) -> int:
    asked = headers.get("Retry-After", "").strip()
    if asked.isdecimal():
        return int(asked)
    if date := parsedate_tz(asked):
        return max(0, mktime_tz(date) - int(time.time()))
    limit = parse_ratelimit_headers(headers)
    return limit.reset_in_seconds if limit and limit.remaining == 0 else 0


def _fix(error: BaseException, failure: _Failure, forbidden: str) -> str:
    if failure.status == 401:
        return LOG_IN
    if str(error).startswith("Invalid metadata in README.md"):
        return "Fix the front matter of CARD.md."
    # The Hub checks the token when it grants access to Xet, so a 403 after that is the storage's.
    from_storage = re.search(r"/v\d/(xorb|shard)|^Error while uploading", str(error))
    if from_storage and failure.status in (402, 403, 413):
        return f"A large file was refused: check the owner's storage quota on the Hub. {_AGAIN}"
    return forbidden if failure.status == 403 else _AGAIN
