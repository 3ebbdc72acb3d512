"""One kernel repo on the Hub. Every call is safe to repeat, and is retried."""

import hashlib
import logging
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from heapq import nlargest
from pathlib import Path

from huggingface_hub import (
    CommitInfo,
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    RepoFile,
    get_token,
)
from huggingface_hub.errors import GatedRepoError, OIDCError, RepositoryNotFoundError

from ..compat.hub_client import validate_card
from ..core.errors import UsageError
from ..core.files import Files
from .failures import LOG_IN, Conflict, HubError, retrying

log = logging.getLogger(__name__)

KERNEL = "kernel"
RECENT_PULL_REQUESTS = 10  # comparing with each one takes a request
_MAY_NOT_CREATE = (
    'Ask for "Kernels Creation" at https://huggingface.co/settings/account. '
    "The token must also be able to write, as that owner."
)
_MAY_NOT_WRITE = (
    "The token is read-only, or the repo isn't yours. Log in with a token that can write to it "
    "(`hf auth login`), or propose the change with --create-pr."
)


@dataclass(frozen=True)
class Changes:
    writes: Files
    deletes: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.writes or self.deletes)


@dataclass(frozen=True)
class Commit:
    """The files of one commit. `Commit()` stands for a branch that doesn't exist."""

    sha: str | None = None
    files: Mapping[str, RepoFile] = field(default_factory=dict)

    def holds(self, path: str, content: bytes) -> bool:
        if (file := self.files.get(path)) is None:
            return False
        if file.lfs:
            return file.lfs.sha256 == hashlib.sha256(content).hexdigest()
        git_hash = hashlib.sha256 if len(file.blob_id) == 64 else hashlib.sha1
        return file.blob_id == git_hash(b"blob %d\0" % len(content) + content).hexdigest()

    def results_from(self, parent: "Commit", changes: Changes) -> bool:
        # The Hub itself adds a line to .gitattributes for a large file.
        touched = {*changes.writes, *changes.deletes, ".gitattributes"}
        ours, theirs = (
            {path: file.blob_id for path, file in commit.files.items() if path not in touched}
            for commit in (self, parent)
        )
        return (
            ours == theirs
            and all(self.holds(*file) for file in changes.writes.items())
            and not any(path in self.files for path in changes.deletes)
        )


def has_token() -> bool:
    try:
        token = get_token()
    except OIDCError as error:
        raise UsageError(str(error), LOG_IN) from None
    # The HTTP library would quote such a token in its error.
    if token and not (token.isascii() and token.isprintable()):
        raise UsageError(
            "The Hugging Face token has characters that aren't printable ASCII.", LOG_IN
        )
    return token is not None


class Remote:
    def __init__(self, repo_id: str, *, once: bool = False) -> None:
        """Looks the repo up. `repo_id` then has the Hub's spelling, and follows a rename.

        With `once`, the lookup isn't retried.
        """
        self.repo_id = repo_id
        self.api = HfApi(library_name="kernelgen", token=has_token())
        self.exists = self.private = False
        self._blobs: dict[str, bytes] = {}
        retrying(f"look up {repo_id}", self._look_up, once=once)

    @property
    def url(self) -> str:
        return f"{self.api.endpoint}/kernels/{self.repo_id}"

    def branches(self) -> dict[str, str]:
        """The head of each branch."""
        if not self.exists:
            return {}
        refs = retrying(
            f"list the branches of {self.repo_id}",
            lambda: self.api.list_repo_refs(self.repo_id, repo_type=KERNEL),
        )
        return {ref.name: ref.target_commit for ref in refs.branches}

    def commit_at(self, sha: str | None) -> Commit:
        if sha is None:
            return Commit()
        entries = retrying(
            f"list the files of {self.repo_id}",
            lambda: list(
                self.api.list_repo_tree(
                    self.repo_id, recursive=True, revision=sha, repo_type=KERNEL
                )
            ),
        )
        return Commit(sha, {entry.path: entry for entry in entries if isinstance(entry, RepoFile)})

    def read(self, commit: Commit, path: str) -> bytes | None:
        """A small file, or None when the commit has none. The user's cache is left alone."""
        if (file := commit.files.get(path)) is None:
            return None
        if file.blob_id not in self._blobs:
            with tempfile.TemporaryDirectory() as cache:
                saved = retrying(
                    f"read {path} from {self.repo_id}",
                    lambda: self.api.hf_hub_download(
                        self.repo_id, path, repo_type=KERNEL, revision=commit.sha, cache_dir=cache
                    ),
                )
                self._blobs[file.blob_id] = Path(saved).read_bytes()
        return self._blobs[file.blob_id]

    def validate_card(self, card: str) -> None:
        retrying("validate the card", lambda: validate_card(self.api, card, KERNEL))

    def create(self, *, private: bool) -> None:
        retrying(
            f"create {self.repo_id}",
            # None leaves the choice to the organisation's default.
            lambda: self.api.create_repo(
                self.repo_id, repo_type=KERNEL, private=private or None, exist_ok=True
            ),
            forbidden=_MAY_NOT_CREATE,
        )
        retrying(f"look up {self.repo_id}", self._look_up)
        if not self.exists:
            raise HubError(f"{self.repo_id} exists, and the token can't read it.", LOG_IN)

    def create_branch(self, branch: str, at: Commit) -> None:
        try:
            retrying(
                f"create the branch {branch} in {self.repo_id}",
                lambda: self.api.create_branch(
                    self.repo_id, branch=branch, revision=at.sha, repo_type=KERNEL
                ),
                forbidden=_MAY_NOT_WRITE,
            )
        except HubError as error:
            if error.status != 409:
                raise
            if self.branches().get(branch) != at.sha:  # if equal, an earlier try created it
                raise Conflict(self.repo_id, branch) from error

    def delete_branch(self, branch: str) -> None:
        try:
            retrying(
                f"delete the branch {branch} of {self.repo_id}",
                lambda: self.api.delete_branch(self.repo_id, branch=branch, repo_type=KERNEL),
                forbidden=_MAY_NOT_WRITE,
            )
        except HubError as error:
            if error.status != 404:
                raise

    def commit(self, branch: str, parent: Commit, changes: Changes, message: str) -> Commit:
        """One commit on top of `parent`, which must still be the head of `branch`."""

        def landed() -> Commit | None:
            head = self.commit_at(self.branches().get(branch))
            return head if head.results_from(parent, changes) else None

        try:
            made = retrying(
                f"upload to {self.repo_id}",
                lambda: self.commit_at(self._send(branch, parent, changes, message).oid),
                forbidden=_MAY_NOT_WRITE,
                landed=landed,
            )
        except HubError as error:
            moved = error.status in (404, 409) and self.branches().get(branch) != parent.sha
            if error.status != 412 and not moved:
                raise
            if late := landed():  # a try that had timed out was applied after all
                return late
            raise Conflict(self.repo_id, branch) from error
        # If the head has these files already, the client skips the commit and its parent check.
        if not made.results_from(parent, changes):
            raise Conflict(self.repo_id, branch)
        return made

    def propose(self, branch: str, parent: Commit, changes: Changes, message: str) -> str:
        """The URL of a pull request with these changes, opened unless a recent one has them."""

        def landed() -> str | None:
            for number, sha in nlargest(RECENT_PULL_REQUESTS, self._pull_requests().items()):
                if self.commit_at(sha).results_from(parent, changes):
                    return f"{self.url}/discussions/{number}"
            return None

        # The client can't ask whether a kernel repo's pull request is open.
        if url := landed():
            log.warning("%s has this change already. If it is closed, reopen it there.", url)
            return url
        return retrying(
            f"open a pull request on {self.repo_id}",
            lambda: str(self._send(branch, parent, changes, message, create_pr=True).pr_url),
            forbidden="Use a token that may open pull requests on that repo.",
            landed=landed,
        )

    def _look_up(self) -> None:
        try:
            info = self.api.kernel_info(self.repo_id)
        except GatedRepoError:
            raise
        except RepositoryNotFoundError:
            return
        self.repo_id, self.exists, self.private = info.id, True, bool(info.private)

    def _pull_requests(self) -> dict[int, str]:
        refs = retrying(
            f"list the pull requests of {self.repo_id}",
            lambda: self.api.list_repo_refs(
                self.repo_id, repo_type=KERNEL, include_pull_requests=True
            ),
        )
        return {int(pr.ref.rpartition("/")[2]): pr.target_commit for pr in refs.pull_requests or ()}

    def _send(
        self, branch: str, parent: Commit, changes: Changes, message: str, create_pr: bool = False
    ) -> CommitInfo:
        additions = [CommitOperationAdd(*file) for file in changes.writes.items()]
        # By default the client drops every file that the repo's .gitignore matches.
        self.api.preupload_lfs_files(
            self.repo_id,
            additions,
            repo_type=KERNEL,
            revision=branch,
            create_pr=create_pr,
            free_memory=False,
            gitignore_content="# nothing\n",
        )
        return self.api.create_commit(
            self.repo_id,
            [*map(CommitOperationDelete, changes.deletes), *additions],
            commit_message=message,
            repo_type=KERNEL,
            revision=branch,
            parent_commit=parent.sha,
            create_pr=create_pr,
        )
