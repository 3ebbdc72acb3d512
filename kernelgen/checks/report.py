"""What `check` returns."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Literal

Status = Literal["passed", "failed", "skipped"]


@dataclass(frozen=True)
class CheckResult:
    name: str
    status: Status
    detail: str


@dataclass(frozen=True)
class Report:
    checks: tuple[CheckResult, ...]
    model: str
    hardware: str
    versions: Mapping[str, str]  # of transformers, torch, kernels and triton

    @property
    def ok(self) -> bool:
        """No check failed. A skipped one proves nothing, and doesn't count either way."""
        return not self.with_status("failed")

    def with_status(self, status: Status) -> tuple[CheckResult, ...]:
        return tuple(result for result in self.checks if result.status == status)

    def to_json(self) -> str:
        checks = [asdict(result) for result in self.checks]
        return json.dumps({"ok": self.ok, "checks": checks}, indent=2)
