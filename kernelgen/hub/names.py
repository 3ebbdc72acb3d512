"""What the Hub calls a repo, a version and a variant."""

import re
from collections.abc import Iterable

from huggingface_hub import constants, parse_hf_uri
from huggingface_hub.utils import validate_repo_id

from ..core.errors import UsageError

MAIN = "main"
README = "README.md"


def parse_repo_id(typed: str) -> str:
    """`owner/repo`, from that or from the URL of the repo, of a branch or of a file."""
    text = typed.strip().rstrip("/").removesuffix(".git")
    try:
        if text.count("/") > 1:
            uri = f"hf://{text}" if text.startswith("kernels/") else text
            parsed = parse_hf_uri(uri, endpoint=constants.ENDPOINT)
            text = parsed.id if parsed.type in ("kernel", "model") else ""
        validate_repo_id(text)
    except ValueError:
        text = ""
    if "/" not in text or not text.isascii():
        raise UsageError(
            f"{typed!r} isn't the id of a kernel repo.",
            "Write OWNER/REPO in letters, digits, '-', '_' and '.', or paste the repo's URL.",
        )
    return text


def branch_of(version: int) -> str:
    return f"v{version}"


def versions_among(branches: Iterable[str]) -> list[int]:
    """The versions that these branches publish, oldest first."""
    return sorted(int(name[1:]) for name in branches if re.fullmatch(r"v(0|[1-9][0-9]*)", name))


def variant_of(path: str) -> str | None:
    parts = path.split("/")
    return parts[1] if len(parts) > 2 and parts[0] == "build" else None


def variants_among(paths: Iterable[str]) -> list[str]:
    return sorted({variant for path in paths if (variant := variant_of(path))})


def metadata_path(variant: str) -> str:
    return f"build/{variant}/metadata.json"
