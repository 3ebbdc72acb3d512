import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kernels import get_local_kernel
from loopback_hub import bad_gateway
from tiny_package import REPO, release_of, send, variant_like, with_files

from kernelgen import UsageError
from kernelgen.hub.download import download_package
from kernelgen.hub.names import parse_repo_id, versions_among
from kernelgen.loading.package import open_package

ELSEWHERE = "torch-stable-abi210-cu130-s390x-linux"


def fetch(version=None, repo=REPO):
    return download_package(repo, version, trust_remote_code=True)


def test_the_latest_version_unless_one_is_named(hub, old, tmp_path):
    send(old)
    send(release_of(tmp_path / "ten", "ten", version=10))
    for version, branch, answer in [(None, "v10", "ten"), (1, "v1", "old")]:
        folder = fetch(version, f"{hub.url}/kernels/{REPO}")
        assert get_local_kernel(folder).layers.Norm().forward(None) == answer
        assert (folder / "README.md").read_bytes() == hub.files(REPO, branch)["README.md"]


def test_a_repo_opens_as_a_package(old):
    send(old)
    assert [use.layer for use in open_package(REPO, trust_remote_code=True).uses] == ["Norm"]


def test_the_card_comes_from_main_when_the_version_has_none(hub, old):
    hub.put(REPO, "v1", old.files)
    hub.put(REPO, "main", {"README.md": b"From main"})
    assert (fetch() / "README.md").read_text() == "From main"


def test_binaries_for_other_machines_are_not_fetched(old):
    send(with_files(old, variant_like(old, ELSEWHERE)))
    assert sorted(path.name for path in (fetch() / "build").iterdir()) == old.variants


def test_a_download_is_retried(hub, old, pauses):
    send(old)
    failures = [bad_gateway()]
    hub.intercept = lambda request, apply: (
        failures.pop() if failures and str(request).startswith("GET /kernels/") else apply()
    )
    assert get_local_kernel(fetch()).layers.Norm().forward(None) == "old"
    assert not failures


def test_without_trust_nothing_is_asked(hub):
    with pytest.raises(UsageError, match="--trust-remote-code"):
        download_package(REPO, None, trust_remote_code=False)
    assert not hub.requests


def test_what_is_not_there_is_named(hub, old):
    with pytest.raises(UsageError, match="no kernel repo owner/tiny"):
        fetch()
    hub.create(REPO)
    with pytest.raises(UsageError, match="no published version"):
        fetch()
    hub.put(REPO, "v1", variant_like(old, ELSEWHERE))
    with pytest.raises(UsageError, match=r"no version 2\.\nChoose from: 1\."):
        fetch(2)
    with pytest.raises(UsageError, match=f"no build for this machine.\nIt has: {ELSEWHERE}"):
        fetch()


def test_downloading_imports_no_checker():
    code = "import sys, kernelgen.hub.download; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "kernelgen.hub.download" in imported
    assert not {"kernelgen.checks", "transformers"} & set(imported)


@pytest.mark.parametrize(
    "typed",
    [
        " owner/my.repo\n",
        "owner/my.repo/",
        "kernels/owner/my.repo",
        "hf://kernels/owner/my.repo@v1",
        "hf.co/kernels/owner/my.repo",
        "https://huggingface.co/kernels/owner/my.repo.git",
        "HTTPS://HuggingFace.co/owner/my.repo?library=kernels#use",
        "https://huggingface.co/kernels/owner/my.repo/tree/v1/build",
    ],
)
def test_spellings_of_a_repo(typed):
    assert parse_repo_id(typed) == "owner/my.repo"


@pytest.mark.parametrize(
    "typed",
    [
        *["", "repo", "/repo", "a/b/c", "a/b c", "a/b:Norm", "a/b--c", "../b", "a/ядро"],
        "https://example.org/owner/repo",
        "https://huggingface.co/datasets/owner/repo",
    ],
)
def test_what_is_no_repo(typed):
    with pytest.raises(UsageError, match="OWNER/REPO"):
        parse_repo_id(typed)


@given(st.lists(st.sampled_from(["hf://", "hf.co", "kernels", "/", "a", ".git", "@", "[", " "])))
def test_any_text_is_a_repo_id_or_a_clear_error(parts):
    try:
        repo_id = parse_repo_id("".join(parts))
    except UsageError:
        return
    assert repo_id.count("/") == 1 and parse_repo_id(repo_id) == repo_id


def test_only_numbered_branches_are_versions():
    assert versions_among(["main", "v10", "v2", "v0", "v1.1", "v01", "venus"]) == [0, 2, 10]
