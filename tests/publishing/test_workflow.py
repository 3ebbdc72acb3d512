"""The steps of a project's GitHub workflow, run with stand-ins that print their arguments."""

import subprocess
from pathlib import Path

import pytest
import yaml

PATH = Path(".github/workflows/kernel.yml")
TEMPLATE = Path(__file__).parents[2] / "templates/project/{{cookiecutter.name}}" / PATH
STEPS = {
    step.get("name"): step
    for step in yaml.safe_load(TEMPLATE.read_text())["jobs"]["kernel"]["steps"]
}
STAND_INS = 'python() { printf "%s\\n" "$@"; }; kernelgen() { python "$@"; }\n'


def run(step, cwd=None, **env):
    script = STAND_INS + STEPS[step]["run"]
    return subprocess.run(
        ["/bin/bash", "-ec", script], cwd=cwd, env=env, capture_output=True, text=True
    )


@pytest.mark.parametrize("url", ["", "kernelgen"])
def test_without_a_git_url_nothing_is_installed(url):
    result = run("Install kernelgen", KERNELGEN_GIT_URL=url)
    assert result.returncode == 1 and "pip" not in result.stdout
    assert result.stdout.startswith("::error::Set the repository variable KERNELGEN_GIT_URL")


@pytest.mark.parametrize("prefix", ["", "git+"])
def test_kernelgen_is_installed_from_the_url(prefix):
    result = run("Install kernelgen", KERNELGEN_GIT_URL=f"{prefix}file:///src/kernelgen@abc")
    assert result.stdout.splitlines()[-1] == "kernelgen @ git+file:///src/kernelgen@abc"


@pytest.mark.parametrize(("repo", "words"), [("", ["push"]), ("a/b; c", ["push", "a/b; c"])])
def test_the_repo_id_is_optional_and_one_word(repo, words):
    assert run("Check and publish", KERNEL_REPO_ID=repo).stdout.splitlines() == words


@pytest.mark.parametrize("backend", ["triton", "cuda", "CUDA"])
def test_only_a_cuda_project_gets_nvcc_and_a_portable_compiler(tmp_path, backend):
    (tmp_path / "kernelgen.toml").write_text(f'model = "cuda"\nbackend = "{backend}"\n')
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/conda").symlink_to("/bin/echo")
    (exported := tmp_path / "exported").touch()
    places = {"CONDA": tmp_path, "RUNNER_TEMP": "/a dir", "GITHUB_ENV": exported}
    conda = run("Install a toolchain for CUDA", tmp_path, **places)
    env = dict(line.split("=") for line in exported.read_text().splitlines())
    wanted = run("Install kernelgen", KERNELGEN_GIT_URL="file:///src", **env).stdout.splitlines()[
        -1
    ]
    assert conda.returncode == 0
    if backend == "triton":
        assert (conda.stdout, env, wanted) == ("", {}, "kernelgen @ git+file:///src")
    else:
        assert "sysroot_linux-64=2.28" in conda.stdout
        assert env["CXX"] == "/a dir/toolchain/bin/x86_64-conda-linux-gnu-g++"
        assert wanted == "kernelgen[cuda] @ git+file:///src"


def test_a_pull_request_never_sees_the_token():
    with_secrets = [step for step in STEPS.values() if "secrets." in str(step)]
    assert [step["if"] for step in with_secrets] == ["github.event_name == 'push'"]


def test_a_project_gets_it_verbatim(rmsnorm_project):
    assert (rmsnorm_project / PATH).read_bytes() == TEMPLATE.read_bytes()
