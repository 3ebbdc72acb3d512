"""Fetching a published package, to check it or to load it. Offline, a cached copy is used."""

import logging
from contextlib import suppress
from pathlib import Path

from huggingface_hub import cached_assets_path, constants
from kernels import VariantAccepted, get_kernel_variants, install_kernel

from ..compat.kernels import cached_versions
from ..core.errors import UsageError
from .failures import Unreachable, retrying
from .names import MAIN, README, branch_of, parse_repo_id, variants_among, versions_among
from .remote import KERNEL, Commit, Remote

log = logging.getLogger(__name__)


def download_package(
    repo: str, version: int | None, *, trust_remote_code: bool, local_files_only: bool = False
) -> Path:
    """A folder with the `build/` and `README.md` of one version: the latest, unless given."""
    repo_id = parse_repo_id(repo)
    if not trust_remote_code:
        raise UsageError(
            f"There is no folder {repo.strip()}, and the repo {repo_id} would run its code here.",
            "If you trust its authors, add --trust-remote-code (trust_remote_code=True).",
        )
    cached = _from_cache(repo_id, version)
    if local_files_only or constants.is_offline_mode():
        if cached is None:
            what = repo_id if version is None else f"{repo_id} {branch_of(version)}"
            raise UsageError(
                f"{what} isn't in the cache, and can't be fetched in offline mode.",
                "Load it once with a network, and without HF_HUB_OFFLINE or local_files_only.",
            )
        return cached
    try:
        return _fetch(Remote(repo_id, once=cached is not None), _cache_of(repo_id), version)
    except Unreachable as error:
        if cached is None:
            raise
        log.warning("%s Using the cached copy, of commit %.8s.", error.message, cached.name)
        return cached


def _cache_of(repo_id: str) -> Path:
    """Holds a folder for each commit, and for each branch a file that names its last one.

    It isn't the loader's cache: a README from another branch mustn't be added to that.
    """
    assets = constants.HF_ASSETS_CACHE
    return cached_assets_path("kernelgen", repo_id.lower(), "packages", assets_dir=assets)


def _from_cache(repo_id: str, version: int | None) -> Path | None:
    """The copy that was last fetched by kernelgen, or else by the stock loader."""
    cache = _cache_of(repo_id)
    ours = versions_among(path.name for path in cache.iterdir())
    if version is None:
        version = max([*ours, *cached_versions(repo_id)], default=None)
    if version in ours:
        folder = cache / (cache / branch_of(version)).read_text()
        if (folder / README).is_file():
            return folder
    if version in cached_versions(repo_id):
        with suppress(FileNotFoundError):  # the loader notes a version before it downloads it
            found = install_kernel(
                repo_id, version=version, local_files_only=True, trust_remote_code=True
            )
            return found.parents[1]
    return None


def _fetch(remote: Remote, cache: Path, version: int | None) -> Path:
    if not remote.exists:
        raise UsageError(
            f"There is no folder and no kernel repo {remote.repo_id}.",
            "Check the spelling. For a private repo, run `hf auth login`.",
        )
    branches = remote.branches()
    branch = branch_of(_chosen(remote, versions_among(branches), version))
    commit = remote.commit_at(branches[branch])
    log.info("Fetching %s %s", remote.repo_id, branch)

    folder = cache / str(commit.sha)
    wanted = [f"build/{variant}/*" for variant in _worth_fetching(remote, commit, branch)]
    retrying(
        f"download {remote.repo_id}",
        lambda: remote.api.snapshot_download(
            remote.repo_id,
            repo_type=KERNEL,
            revision=commit.sha,
            local_dir=folder,
            allow_patterns=[*wanted, README],
            ignore_patterns=["*.pyc"],
        ),
    )
    if README not in commit.files:
        card = remote.read(remote.commit_at(branches.get(MAIN)), README)
        (folder / README).write_bytes(card or b"")
    (cache / branch).write_text(folder.name)  # last, so that it never names a partial download
    return folder


def _chosen(remote: Remote, versions: list[int], asked: int | None) -> int:
    if not versions:
        raise UsageError(f"{remote.repo_id} has no published version.", "Push one first.")
    if asked is not None and asked not in versions:
        raise UsageError(
            f"{remote.repo_id} has no version {asked}.",
            f"Choose from: {', '.join(map(str, versions))}.",
        )
    return versions[-1] if asked is None else asked


def _worth_fetching(remote: Remote, commit: Commit, branch: str) -> list[str]:
    """Every pure-Python variant. Binaries are large, so only the one that this machine loads."""
    variants = variants_among(commit.files)
    binary = variants_among(path for path in commit.files if path.endswith((".so", ".pyd")))
    wanted = [variant for variant in variants if variant not in binary]
    if binary:
        decisions = retrying(
            f"list the variants of {remote.repo_id}",
            lambda: get_kernel_variants(remote.repo_id, revision=commit.sha),
        )
        wanted += [d.variant.variant_str for d in decisions[:1] if isinstance(d, VariantAccepted)]
    if not wanted:
        raise UsageError(
            f"{remote.repo_id} {branch} has no build for this machine.",
            f"It has: {', '.join(variants) or 'none'}.",
        )
    return wanted
