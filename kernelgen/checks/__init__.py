"""Proving a built package against the stock model."""

from .report import CheckResult, Report

__all__ = ["CheckResult", "Report"]
