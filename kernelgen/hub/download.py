"""Fetching a published package, to check it or to load it."""

import logging
from pathlib import Path

from huggingface_hub import cached_assets_path, constants
from kernels import VariantAccepted, get_kernel_variants

from ..errors import UsageError
from .failures import retrying
from .names import MAIN, README, branch_of, parse_repo_id, variants_among, versions_among
from .remote import KERNEL, Commit, Remote

log = logging.getLogger(__name__)


def download_package(repo: str, version: int | None, *, trust_remote_code: bool) -> Path:
    """A folder with the `build/` and `README.md` of one version: the latest, unless given."""
    repo_id = parse_repo_id(repo)
    if not trust_remote_code:
        raise UsageError(
            f"There is no folder {repo.strip()}, and the repo {repo_id} would run its code here.",
            "If you trust its authors, add --trust-remote-code (trust_remote_code=True).",
        )
    remote = Remote(repo_id)
    if not remote.exists:
        raise UsageError(
            f"There is no folder and no kernel repo {repo_id}.",
            "Check the spelling. For a private repo, run `hf auth login`.",
        )
    branches = remote.branches()
    branch = branch_of(_chosen(remote, versions_among(branches), version))
    commit = remote.commit_at(branches[branch])
    log.info("Fetching %s %s", remote.repo_id, branch)

    # Outside the loader's cache, whose snapshots must not gain a README from another branch.
    folder = cached_assets_path(
        "kernelgen", remote.repo_id, str(commit.sha), assets_dir=constants.HF_ASSETS_CACHE
    )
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
    """The pure-Python variants, and the one that the loader takes here: binaries are large."""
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
