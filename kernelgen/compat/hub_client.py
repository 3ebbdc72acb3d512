"""The private names of `huggingface_hub`: its HTTP client, its Xet session and its card check."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import cache, partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from huggingface_hub import HfApi, get_session
from huggingface_hub.utils import _http, _xet


@contextmanager
def wrapping_requests(wrapper: Callable[..., Any]) -> Iterator[None]:
    """Make each request of the block with `wrapper(send, request, **options)`.

    The user's own client factory, with any proxy or certificates, stays in use.
    """
    make_client = _http._GLOBAL_CLIENT_FACTORY
    with ExitStack() as undo:

        def wrapped(client: Any) -> Any:
            undo.enter_context(patch.object(client, "send", partial(wrapper, client.send)))
            return client

        wrapped(get_session())
        # The library replaces its client after a connection error.
        with patch.object(_http, "_GLOBAL_CLIENT_FACTORY", lambda: wrapped(make_client())):
            yield


@contextmanager
def xet_without_retries(timeout: float) -> Iterator[None]:
    """Give the block's large files a Xet session that tries once, and waits `timeout` seconds."""

    @cache
    def session() -> Any:
        from hf_xet import XetConfig, XetSession

        config = XetConfig().with_config("telemetry.enabled", False)
        config = config.with_config("client.retry_max_attempts", 0)
        return XetSession(config.with_config("client.read_timeout", timedelta(seconds=timeout)))

    holder = SimpleNamespace(get=session, sigint_abort=lambda: session().sigint_abort())
    with patch.object(_xet, "_GLOBAL_XET_HOLDER", holder):
        yield


def validate_card(api: HfApi, card: str, repo_type: str) -> None:
    """Ask the Hub what a commit would ask about a README. `RepoCard` can't, for a kernel repo."""
    api._validate_yaml(card, repo_type=repo_type)
