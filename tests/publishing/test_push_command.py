"""`kernelgen push` around its check, which is stood in for here and real in test_push_whole.py."""

import errno
import json
import os
import re
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
from loopback_hub import TOKEN, error
from tiny_package import LAYERS, REPO, REPORT, answer_of, send, write_project
from typer.testing import CliRunner

import kernelgen
from kernelgen import checks
from kernelgen.checks.report import CheckResult
from kernelgen.cli import app
from kernelgen.core.files import read_tree
from kernelgen.publishing import confirm
from kernelgen.publishing import push as command


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return write_project(tmp_path / "work" / "tiny")


@pytest.fixture(autouse=True)
def checked(monkeypatch):
    """The folders that were checked."""
    folders = []
    monkeypatch.setattr(checks, "check", lambda it, **_: folders.append(Path(it)) or REPORT)
    monkeypatch.setattr(command, "confirm_loads", lambda *_: None)
    return folders


def run(*words):
    return CliRunner().invoke(app, ["push", *map(str, words)], catch_exceptions=False)


def general(project):
    return tomllib.loads((project / "build.toml").read_text())["general"]


def test_a_private_push_loads_afresh_and_prints_the_snippet(hub, project, monkeypatch):
    monkeypatch.setattr(command, "confirm_loads", confirm.confirm_loads)
    monkeypatch.setenv("LOCAL_KERNELS", f"{REPO}={project}")
    result = run(f"{hub.url}/kernels/{REPO}", "--private")

    assert result.exit_code == 0, result.stderr
    assert result.stdout.startswith(f"Published {REPO} v1: {hub.url}/kernels/{REPO}/tree/v1\n")
    assert f'"{REPO}:Norm"' in result.stdout
    assert any(str(r).startswith("GET") and r.path.endswith("/layers.py") for r in hub.requests)
    assert TOKEN not in result.output
    saved = [path.read_bytes() for path in project.parents[1].rglob("*") if path.is_file()]
    assert not any(TOKEN.encode() in data for data in [*saved, *hub.files(REPO, "v1").values()])


def test_a_version_that_does_not_load_is_reported(hub, project, monkeypatch):
    monkeypatch.setattr(command, "confirm_loads", confirm.confirm_loads)
    monkeypatch.setattr(confirm, "_PAUSES", (0,))
    hub.intercept = lambda request, apply: (
        error(404, "Lost", "EntryNotFound") if request.path.endswith("metadata.json") else apply()
    )
    result = run(REPO)
    assert result.exit_code == 1 and not result.stdout
    assert "is published, but it didn't load" in result.stderr and "Lost" in result.stderr


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_repo_is_remembered(project, newline, monkeypatch):
    manifest = project / "build.toml"
    before = manifest.read_text()
    manifest.write_text(before, newline=newline)
    assert "kernelgen push your-name/tiny" in run().stderr
    run(REPO)

    after = before.replace("[torch-", f'[general.hub]\nrepo-id = "{REPO}"\n\n[torch-')
    assert manifest.read_bytes().decode() == after.replace("\n", newline)
    assert f"{REPO} v1 is up to date" in run().stdout
    monkeypatch.chdir(project.parents[1])
    assert json.loads(run("./work/tiny", "--json").stdout)["status"] == "unchanged"
    run("owner/moved", project)
    assert general(project)["hub"] == {"repo-id": "owner/moved"}


def test_among_several_the_project_named_like_the_repo(project, checked):
    other = write_project(project.with_name("my_other"), "other")
    assert run("owner/neither").exit_code == 2
    assert run("owner/My-Other").exit_code == run("owner/third", project).exit_code == 0
    assert checked == [other, project]


@pytest.mark.parametrize(
    ("words", "token", "code", "message"),
    [
        (["no repo"], TOKEN, 2, "isn't the id of a kernel repo"),
        ([REPO, "--version", "-1"], TOKEN, 2, "no version -1"),
        ([REPO, "--create-pr"], TOKEN, 2, "needs a version that exists"),
        ([REPO], None, 2, "hf auth login"),
        ([REPO], "hf_pasted\u200b", 2, "aren't printable ASCII"),
        ([REPO], "hf_expired", 1, "hf auth login"),
    ],
)
def test_bad_input_is_reported_before_the_check(hub, project, checked, words, token, code, message):
    hub.log_in(token)
    result = run(*words)
    assert (result.exit_code, checked, hub.writes) == (code, [], [])
    assert message in result.stderr and "hf_" not in result.output


def test_a_break_is_refused_before_the_check_and_its_fix_works(hub, project, checked):
    run(REPO)
    layers = LAYERS.format(answer="two").replace("hidden_states", "x")
    (project / "torch-ext/tiny/layers.py").write_text(layers)
    refusal = run()
    assert refusal.exit_code == 2 and len(checked) == 1

    assert run(*refusal.stderr.split()[-2:]).exit_code == 0
    assert json.loads(hub.files(REPO, "v2")["build/torch-cpu/metadata.json"])["version"] == 2
    assert (general(project)["version"], answer_of(1), answer_of(2)) == (2, "old", "two")


def test_a_dry_run_needs_no_token_and_changes_no_source(hub, project, checked):
    hub.log_in(None)
    before = b"\xef\xbb\xbf" + (project / "build.toml").read_bytes()
    (project / "build.toml").write_bytes(before)
    result = run(REPO, "--dry-run", "--version", "2")

    assert result.stdout.startswith(f"A push to {REPO} v2 would:\n  add    README.md\n")
    assert checked and not hub.writes
    assert (project / "build.toml").read_bytes() == before


@pytest.mark.parametrize("words", [["--dry-run"], ["--dry-run", "--version", 2], ["--version", 2]])
def test_the_project_is_untouched_until_a_new_version_is_published(project, monkeypatch, words):
    def check(package, **_):
        metadata = json.loads((package.root / "build/torch-cpu/metadata.json").read_text())
        seen.append((metadata["version"], read_tree(project)))
        return REPORT

    seen, before = [], read_tree(project)
    monkeypatch.setattr(checks, "check", check)
    assert run(REPO, *words).exit_code == 0
    assert seen == [(2 if 2 in words else 1, before)]  # so a kill at this point loses nothing
    assert (read_tree(project) == before) == ("--dry-run" in words)


def test_a_full_disk_after_the_upload_leaves_the_manifest_whole(hub, project, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = (project / "build.toml").read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    result = run(REPO, "--version", "2")
    assert result.exit_code == 0 and "Set version = 2 there" in result.stderr
    assert (project / "build.toml").read_bytes() == before and hub.files(REPO, "v2")


@pytest.mark.parametrize(
    ("file", "was", "now", "message"),
    [
        ("build.toml", "[torch-", '[general.hub]\nbranch = "dev"\n[torch-', "`branch` under"),
        ("CARD.md", "license: mit", "license: gpl-3.0-only", "front matter of CARD.md"),
        ("CARD.md", "license: mit", "tags: [a", "front matter of CARD.md"),
    ],
)
def test_a_bad_file_is_refused_before_the_check(hub, project, checked, file, was, now, message):
    (project / file).write_text((project / file).read_text().replace(was, now))
    result = run(REPO)
    assert result.exit_code and message in result.stderr and not checked and not hub.writes


def test_a_project_from_an_older_kernelgen_is_told_of_the_fixes_once(project):
    assert len(re.findall("`kernelgen update .*` fixes wrong results", run(REPO).stderr)) == 1


def test_a_failed_check_keeps_the_version_and_the_owners_edit(hub, project, monkeypatch):
    def check(folder, **_):
        with (project / "build.toml").open("a") as manifest:
            manifest.write("# mine\n")
        return replace(REPORT, checks=(CheckResult("logits", "failed", "off by 1"),))

    monkeypatch.setattr(checks, "check", check)
    before = (project / "build.toml").read_text()
    result = run(REPO, "--version", "2")
    assert result.exit_code == 1 and "logits: off by 1" in result.stderr and not hub.writes
    assert (project / "build.toml").read_text() == before + "# mine\n"


@pytest.mark.parametrize("edited", ["torch-ext/tiny/layers.py", "CARD.md"])
@pytest.mark.parametrize("version", [1, 2])
def test_only_the_bytes_that_were_checked_are_uploaded(hub, project, monkeypatch, edited, version):
    def check(folder, **_):
        with (project / edited).open("a") as file:
            file.write("# edited\n")
        return REPORT

    monkeypatch.setattr(checks, "check", check)
    assert "changed while it was being checked" in run(REPO, "--version", version).stderr
    assert not hub.writes


def test_a_push_by_someone_else_during_the_check_is_noticed(project, new, monkeypatch):
    monkeypatch.setattr(checks, "check", lambda *_, **__: send(new) and REPORT)
    assert "Someone else pushed to v1" in run(REPO).stderr
    assert answer_of() == "new"


def test_stray_files_stay_home(hub, project):
    kernelgen.build(project)
    for folder in [".", "torch-ext/tiny", "benchmarks", "build"]:
        for name in [".env", "key.pem"]:
            (project / folder / name).write_text("SECRET")
    for name in ["benchmarks/benchmark_local.py", "torch-ext/tiny/local.py"]:
        (project / name).write_text("SECRET")
    (project / ".gitignore").write_text("*local.py\n")
    assert run(REPO).exit_code == 0

    files = hub.files(REPO, "v1")
    assert {path.split("/")[0] for path in files} - {".gitattributes"} == {
        "README.md",
        "benchmarks",
        "build",
    }
    assert not any(b"SECRET" in content for content in files.values())


def test_a_secret_inside_a_variant_stops_the_push(hub, project):
    kernelgen.build(project)
    (project / "build/torch-cpu/.env").write_text("SECRET")
    assert run(REPO).exit_code == 2 and not hub.writes


@pytest.mark.parametrize(
    "name", ["CARD.md", "benchmarks", "benchmarks/benchmark.py", "torch-ext/tiny/layers.py"]
)
def test_a_link_out_of_the_project_is_refused(hub, project, tmp_path, name):
    (project / name).symlink_to((project / name).rename(tmp_path / "outside"))
    result = run(REPO)
    assert result.exit_code == 2 and "leads out of the project" in result.stderr
    assert not hub.writes
