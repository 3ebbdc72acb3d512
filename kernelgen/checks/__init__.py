"""Proving a built package against the stock model. Only the worker process imports torch."""

from collections.abc import Sequence
from dataclasses import replace

from ..core.commands import command
from ..core.errors import UsageError
from ..core.project import StrPath
from ..loading.package import open_package, require_uses
from .catalog import COMPILING, STARTED_WITH, group_of, select, without_a_model
from .job import Job, Options
from .report import CheckResult, Report
from .supervisor import supervise, warm_worker

__all__ = ["CheckResult", "Report", "check", "warm_worker"]

TIMEOUT = 120.0
FULL_TIMEOUT = 3600.0


def check(
    target: StrPath | None = None,
    *,
    model: str | None = None,
    only: Sequence[str] = (),
    with_: Sequence[str] = (),
    full: bool = False,
    use: Sequence[str] = (),
    timeout: float | None = None,
    seed: int = 0,
    trust_remote_code: bool = False,
) -> Report:
    """Check a project, a folder of builds or a Hub repo against the stock model.

    `only` names checks or groups, and `with_` adds checks that don't run by default. `timeout`
    is the seconds that one case may take.
    """
    names = select(only, with_)
    if timeout is not None and not 0 < timeout < 1e6:
        raise UsageError(f"The time limit can't be {timeout:g} s.", "Try --timeout 120.")
    if not 0 <= seed < 2**32:
        raise UsageError(f"The seed can't be {seed}.", f"Choose one from 0 to {2**32 - 1}.")
    package = open_package(target, use=use, trust_remote_code=trust_remote_code)
    if not package.has_model:
        if model is not None or use:
            raise UsageError(
                f"{package} was written with --from, so it has no model of Transformers.",
                "Leave out --model and --use.",
            )
        names = without_a_model(names, only, with_)
    needs_mapping = any(group_of(name) != "package" for name in names)
    # Someone's project may have only functions. Then the checks of layers are skipped.
    if needs_mapping and not package.generated and (package.layer_classes or not package.project):
        require_uses(package)

    options = Options(seed=seed, full=full, real_weights=model is not None)
    limit = timeout or (FULL_TIMEOUT if full else TIMEOUT)
    running_order = tuple(sorted(names, key=(*STARTED_WITH, COMPILING).__contains__))
    report = supervise(Job(package, running_order, model, trust_remote_code, options, limit))
    results = sorted(report.checks, key=lambda result: names.index(result.name))

    words = ["check", *([str(target)] if target else [])]
    valued = [("--model", model), ("--seed", seed), ("--timeout", timeout)]
    for flag, value in [*valued, *(("--use", text) for text in use)]:
        words += [flag, str(value)] if value else []
    words += ["--full"] * full + ["--trust-remote-code"] * trust_remote_code
    return replace(report, checks=tuple(_with_replay(c, words) for c in results))


def _with_replay(result: CheckResult, words: Sequence[str]) -> CheckResult:
    if result.status != "failed":
        return result
    replay = command(*words, "--only", result.name)
    return replace(result, detail=f"{result.detail}\nReplay: {replay}")
