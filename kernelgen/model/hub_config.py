"""Reading a model's config from the Hub."""

from pathlib import Path
from urllib.parse import unquote, urlsplit

from huggingface_hub import (
    constants,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
)

from ..core.errors import KernelgenError, UsageError
from ..hub.failures import HubError, retrying, root_cause
from .config_limits import require_small_file

CONFIG = "config.json"
HUB_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co")
WAYS_TO_NAME = "Name a Hub model (owner/name), a model type such as llama, a folder or its config."


def is_url(text: str) -> bool:
    return "://" in text or text.lower().split("/")[0] in HUB_HOSTS


def repo_of_url(url: str) -> str:
    """The model's id in the address of any of its pages."""
    try:
        parts = urlsplit(url if "://" in url else f"https://{url}")
    except ValueError:
        raise UsageError(f"{url} isn't a valid address.", WAYS_TO_NAME) from None
    names = [unquote(name) for name in parts.path.split("/") if name]
    on_hub = parts.netloc.lower() in (*HUB_HOSTS, urlsplit(constants.ENDPOINT).netloc.lower())
    if not on_hub or not names or names[0] in ("datasets", "spaces", "collections", "docs"):
        raise UsageError(f"{url} isn't the address of a model on the Hub.", WAYS_TO_NAME)
    views = ("tree", "blob", "resolve", "raw")
    length = 1 if len(names) > 2 and names[1] in views else 2  # the oldest models have no owner
    repo, page = "/".join(names[:length]), names[length:]
    if len(page) > 1 and page[0] in views and page[1] != "main":
        raise UsageError(
            f"{url} names the revision {page[1]}, and kernelgen reads a model's main branch.",
            f"Name {repo}, or download that revision and name its folder.",
        )
    return repo


def fetch_config(repo: str, *, hint: str = "") -> Path:
    """The config of `repo`. If the Hub won't give it, a cached one is used, as in Transformers."""
    doing = f"fetch the config of {repo}"
    try:
        # The download would retry a dead network for half a minute, so probe it once first.
        found = retrying(doing, lambda: get_hf_file_metadata(hf_hub_url(repo, CONFIG)), once=True)
    except KernelgenError as error:
        cause = root_cause(error)
        if not isinstance(cause, HFValidationError | RemoteEntryNotFoundError) and isinstance(
            cached := try_to_load_from_cache(repo, CONFIG), str
        ):
            return Path(cached)
        raise _explained(repo, error, hint) from None
    require_small_file(f"The {CONFIG} of {repo}", found.size or 0)
    return Path(retrying(doing, lambda: hf_hub_download(repo, CONFIG)))


def _explained(repo: str, error: KernelgenError, hint: str) -> UsageError:
    match root_cause(error):
        case HFValidationError():
            return UsageError(
                f"{repo!r} isn't a model type, a Hub id or a path that exists.",
                hint or WAYS_TO_NAME,
            )
        case GatedRepoError():
            return UsageError(
                f"{repo} is gated, and you don't have access to it.",
                f"Accept its terms at {constants.ENDPOINT}/{repo}, then log in: hf auth login",
            )
        case RepositoryNotFoundError():
            return UsageError(
                f"There is no model {repo} on the Hub, and no folder of that name.",
                hint or "Check the spelling. If it is private, log in: hf auth login",
            )
        case RemoteEntryNotFoundError():
            return UsageError(
                f"{repo} has no {CONFIG}, so Transformers can't load it as a model.",
                "If it is an adapter or a GGUF file, name the model that it was made from.",
            )
    if isinstance(error, HubError) and error.status in (401, 403):
        return UsageError(error.message, error.fix)
    return UsageError(
        f"Can't reach the Hub. {error.message}",
        f"{hint} Check the network, or name a model type, a folder or a config file.".strip(),
    )
