import json
from dataclasses import replace

import pytest
from huggingface_hub import RepoCard
from loopback_hub import STRANGER_TOKEN
from tiny_package import (
    LAYERS,
    REPO,
    REPORT,
    answer_of,
    build_files,
    look,
    release_of,
    send,
    variant_like,
    with_files,
)

from kernelgen import KernelgenError, UsageError
from kernelgen.checks.report import CheckResult
from kernelgen.compat.kernels import hides
from kernelgen.core.card import find_snippet
from kernelgen.publishing.publish import publish

COMPILED = "torch-stable-abi210-cu130-aarch64-linux"


def readme(hub, branch="v1"):
    return hub.files(REPO, branch)["README.md"].decode()


def test_a_first_push_makes_the_version_in_one_step(hub, old):
    pushed = send(old)

    assert (pushed.status, pushed.url) == ("published", f"{hub.url}/kernels/{REPO}/tree/v1")
    assert [sha for branch, sha in hub.repo(REPO).history if branch == "v1"] == [pushed.commit]
    assert set(hub.repo(REPO).branches) == {"main", "v1"}
    assert build_files(hub.files(REPO, "v1")) == old.files
    assert set(hub.files(REPO, "main")) == {".gitattributes", "README.md"}
    assert readme(hub) == readme(hub, "main")
    assert answer_of() == "old"


def test_an_update_is_one_commit_that_also_deletes(hub, old, new):
    first = send(old)
    hub.put(REPO, "v1", {"NOTES.md": b"by hand", "benchmarks/data.csv": b"1"})
    before = len(hub.repo(REPO).history)
    pushed = send(new)

    assert [branch for branch, _ in hub.repo(REPO).history[before:]] == ["v1", "main"]
    assert build_files(hub.files(REPO, "v1")) == {**new.files, "benchmarks/data.csv": b"1"}
    assert hub.files(REPO, "v1")["NOTES.md"] == b"by hand"
    assert set(pushed.deleted) == old.files.keys() - new.files.keys()
    assert "build/torch-cpu/layers.py" in pushed.changed and not pushed.added
    assert pushed.commit != first.commit
    assert answer_of() == "new"


def test_an_unchanged_package_writes_nothing(hub, old):
    release = with_files(old, variant_like(old, COMPILED))  # a large file has another kind of hash
    first = send(release)
    hub.requests.clear()
    again = send(release)

    assert (again.status, again.commit, again.main_readme) == (
        "unchanged",
        first.commit,
        "unchanged",
    )
    assert not hub.writes


@pytest.mark.parametrize("first", [True, False])
def test_a_dry_run_lists_what_the_push_then_does(hub, old, new, first):
    if not first:
        send(old)
    hub.requests.clear()
    planned = send(new, dry_run=True)

    assert not hub.writes
    done = send(new)
    assert planned.added + planned.changed
    assert replace(planned, status="published", commit=done.commit) == done


def test_a_failed_check_uploads_nothing(hub, old):
    report = replace(REPORT, checks=(CheckResult("logits", "failed", "off by 0.5"),))
    with pytest.raises(KernelgenError, match=r"logits: off by 0\.5"):
        send(old, report=report)
    assert not hub.writes


def test_a_new_version_leaves_the_older_alone_and_takes_the_front_page(hub, old, new, tmp_path):
    first = send(old)
    send(release_of(tmp_path / "two", "two", version=2))

    assert hub.repo(REPO).branches["v1"] == first.commit
    assert (answer_of(1), answer_of(2)) == ("old", "two")
    assert '"version": 2' in readme(hub, "main") and '"version": 1' in readme(hub)
    assert send(new).main_readme == "kept"
    assert readme(hub, "main") == readme(hub, "v2")


def test_a_build_left_on_main_does_not_reach_a_new_version(hub, old, new):
    hub.put(REPO, "main", {**old.files, **variant_like(old, COMPILED)})
    send(new)
    assert build_files(hub.files(REPO, "v1")) == new.files


def test_an_empty_version_branch_is_mended(hub, new):
    hub.put(REPO, "v1", {"build/torch-cpu/layers.py": b"half of an upl"})
    send(new)
    assert answer_of() == "new"


def test_the_repos_gitignore_drops_nothing(hub, old):
    hub.put(REPO, "main", {".gitignore": b"build/*\n"})
    send(old)
    assert build_files(hub.files(REPO, "v1")) == old.files


def test_the_hubs_spelling_of_the_id_is_used(hub, old):
    assert send(old, "OWNER/tiny").repo_id == REPO
    assert send(old, "Owner/Tiny").status == "unchanged"


def test_private(hub, old, new):
    send(old, private=True)
    send(new)
    assert hub.repo(REPO).private and answer_of() == "new"


def test_private_stops_at_a_public_repo(hub, old):
    early = look(old, private=True)
    hub.create(REPO)
    with pytest.raises(UsageError, match="already public"):
        look(old, private=True)
    with pytest.raises(UsageError, match="already public"):  # made during the check
        publish(early, REPORT)
    assert list(map(str, hub.writes)) == ["POST /api/repos/create"]


def test_a_stranger_opens_a_pull_request(hub, old, new):
    send(old)
    branches = dict(hub.repo(REPO).branches)
    hub.log_in(STRANGER_TOKEN)
    pushed = send(new, create_pr=True)

    repo = hub.repo(REPO)
    assert pushed.status == "pull-request" and pushed.url.endswith("/discussions/1")
    assert repo.branches == branches
    assert build_files(repo.commits[repo.pull_requests[0]]) == new.files
    assert send(old, create_pr=True).status == "unchanged"


def test_the_same_change_opens_no_second_pull_request(hub, old, new, caplog):
    send(old)
    repo = hub.repo(REPO)
    repo.pull_requests += [repo.branches["v1"]] * 11  # other people's
    urls = {send(new, create_pr=True).url for _ in range(2)}
    assert urls == {f"{hub.url}/kernels/{REPO}/discussions/12"}
    assert len(repo.pull_requests) == 12
    assert caplog.text.count("has this change already") == 1


def test_a_pull_request_needs_the_version(hub, old):
    with pytest.raises(UsageError, match="has no v1"):
        send(old, create_pr=True)
    assert not hub.writes


def test_a_variant_from_the_same_sources_is_kept(hub, old):
    elsewhere = variant_like(old, COMPILED)
    send(with_files(old, elsewhere))
    pushed = send(old)

    assert (pushed.status, pushed.kept_variants) == ("unchanged", (COMPILED,))
    assert elsewhere.items() <= hub.files(REPO, "v1").items()


def test_a_stale_variant_goes_only_if_it_hides_the_build(hub, old, new, said):
    harmless = variant_like(old, "torch-xpu")
    send(with_files(old, variant_like(old, COMPILED) | harmless))
    pushed = send(new)

    assert (pushed.removed_variants, pushed.kept_variants) == ((COMPILED,), ("torch-xpu",))
    assert build_files(hub.files(REPO, "v1")) == {**new.files, **harmless}
    assert f"{COMPILED} is stale" in said.text and "torch-xpu is from other sources" in said.text


@pytest.mark.parametrize(
    ("other", "ours", "hidden"),
    [
        ("torch213-cu130-x86_64-linux", "torch-cuda", True),
        ("torch28-cxx98-cu126-aarch64-linux", "torch-cuda", True),
        ("tvm-ffi01-cu130-x86_64-linux", "torch-cuda", True),
        ("torch210-metal-aarch64-darwin", "torch-metal", True),
        ("torch213-cu130-x86_64-linux", "torch-cpu", False),
        ("torch-universal", "torch-cuda", False),
        ("torch-cuda", "torch-stable-abi210-cu130-x86_64-linux", False),
        ("torch213-cu130-x86_64-linux", "torch-stable-abi210-cu130-x86_64-linux", False),
        ("torch-stable-abi211-cu130-x86_64-linux", "torch-stable-abi210-cu130-x86_64-linux", True),
        ("torch-stable-abi210-cu128-x86_64-linux", "torch-stable-abi210-cu126-x86_64-linux", True),
        ("torch-stable-abi210-cu126-x86_64-linux", "torch-stable-abi210-cu128-x86_64-linux", False),
        ("torch-stable-abi210-cu130-x86_64-linux", "torch-stable-abi210-cu128-x86_64-linux", False),
        (
            "torch-stable-abi211-cu130-aarch64-linux",
            "torch-stable-abi210-cu130-x86_64-linux",
            False,
        ),
        ("notes", "torch-cuda", False),
    ],
)
def test_which_variant_hides_which(other, ours, hidden):
    assert hides(other, ours) is hidden


def test_a_break_is_refused_with_the_next_free_version(hub, old, tmp_path):
    send(old)
    hub.put(REPO, "v3", {})
    hub.requests.clear()
    renamed = {"torch-ext/tiny/layers.py": LAYERS.format(answer=0).replace("Norm", "Other")}
    with pytest.raises(UsageError, match=r"(?s)the layer Norm is gone.*--version 4"):
        send(release_of(tmp_path / "renamed", files=renamed))
    assert not hub.writes


@pytest.mark.parametrize(
    ("archs", "refused"),
    [(["9.0+PTX"], True), (["8.0", "9.0"], True), (["7.5", "8.0+PTX"], False)],
)
def test_a_rebuilt_binary_must_serve_the_same_gpus(old, archs, refused):
    def compiled_for(archs):
        files, path = variant_like(old, COMPILED), f"build/{COMPILED}/metadata.json"
        metadata = json.loads(files[path]) | {"backend": {"type": "cuda", "archs": archs}}
        return with_files(old, files | {path: json.dumps(metadata).encode()})

    send(compiled_for(["8.0", "9.0+PTX"]))
    if refused:
        with pytest.raises(UsageError, match=r"serves the GPUs 8\.0, 9\.0\+PTX"):
            send(compiled_for(archs))
    else:
        assert send(compiled_for(archs)).status == "published"


def test_an_addition_must_reach_every_variant(hub, old, tmp_path):
    layers = LAYERS.format(answer=0)
    files = {"torch-ext/tiny/layers.py": layers + layers.replace("Norm", "Extra")}
    grown = release_of(tmp_path / "grown", files=files)
    send(with_files(old, variant_like(old, "torch-xpu")))
    with pytest.raises(UsageError, match="torch-xpu isn't rebuilt, so it would lack Extra"):
        send(grown)

    send(old, "owner/other")
    assert send(grown, "owner/other").status == "published"


def test_published_code_is_read_and_never_run(hub, old, new, tmp_path):
    send(old)
    path, ran = "build/torch-cpu/layers.py", tmp_path / "ran"
    hub.put(REPO, "v1", {path: old.files[path] + f"open({str(ran)!r}, 'w')\n".encode()})
    assert send(new).status == "published"
    assert not ran.exists()


def test_what_cannot_be_compared_is_not_replaced(hub, old, new):
    send(old)
    hub.put(REPO, "v1", {"build/torch-cpu/__init__.py": None, "build/torch-cpu/_tiny.zip": b"PK"})
    with pytest.raises(UsageError, match=r"(?s)torch-cpu can't be compared.*--version 2"):
        send(new)


def test_the_card_says_where_it_lives_and_what_was_checked(hub, old):
    pushed = send(old)

    assert RepoCard(readme(hub)).data.license == "mit"
    assert pushed.snippet == find_snippet(readme(hub))
    assert f'"{REPO}:Norm"' in pushed.snippet and "your-name" not in readme(hub)
    assert (
        "## Checked on\n\n"
        "- **qwen3 on a CPU**, with transformers 5.27.1, torch 2.13.0\n"
        "  - Passed: logits\n"
        "  - Skipped cuda-graph: no GPU\n"
    ) in readme(hub)


def test_checks_of_the_same_sources_add_up_on_the_card(hub, old, new):
    on_gpu = replace(REPORT, hardware="an H100 **\n<b>№_1_", checks=REPORT.checks[:1])
    send(old, report=on_gpu)
    assert send(old).changed == ("README.md",)
    assert "on an H100 \\*\\* \\<b>№\\_1\\_**" in readme(hub) and "on a CPU" in readme(hub)
    assert send(old, report=on_gpu).status == send(old).status == "unchanged"

    send(new)
    assert "H100" not in readme(hub)


@pytest.mark.parametrize("edit", [b"Mine. %b", b"%bMine.", b"\xff%.0b"])
def test_a_front_page_edited_on_the_hub_stays_until_asked(hub, old, new, said, edit):
    send(old)
    edited = edit % hub.files(REPO, "main")["README.md"]
    hub.put(REPO, "main", {"README.md": edited})

    assert send(new).main_readme == "kept"
    assert hub.files(REPO, "main")["README.md"] == edited
    assert "--overwrite-readme" in said.text and answer_of() == "new"
    assert send(new, overwrite_readme=True).main_readme == "updated"
    assert readme(hub, "main") == readme(hub)


def test_replacing_an_edited_version_readme_says_where_the_text_is(hub, old, new, said):
    send(old)
    hub.put(REPO, "v1", {"README.md": b"Mine."})
    edited = hub.repo(REPO).branches["v1"]
    send(new)
    assert f"/blob/{edited}/README.md" in said.text
