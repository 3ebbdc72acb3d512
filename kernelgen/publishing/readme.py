"""The card as it is published: the real repo id, what it was checked on, and a seal.

The seal is a hash of the text above it, so that an edit made on the Hub can be told from ours.
"""

import hashlib
import re

from ..checks.report import Report
from ..core.card import with_repo
from .release import Release

_HEADING = "\n\n## Checked on\n\n"
_SEAL = "\n<!-- Published by kernelgen from CARD.md. sources: {} text: {} -->\n"
_SEALED = re.compile("(.*)" + re.escape(_SEAL).replace(r"\{\}", r"(\w+)"), re.S)
_ENTRY = re.compile(r"^- (\*\*.*?\*\*), with .*\n(?:  - .*\n)*", re.M)


def write_readme(release: Release, report: Report, repo_id: str, published: bytes | None) -> bytes:
    """The new README. It keeps the "Checked on" entries of `published` if the sources match."""
    text, sources = _unsealed(published) or ("", "")
    earlier = text.rpartition(_HEADING)[2] if sources == release.sources else ""
    entries = {entry[1]: entry[0] for entry in _ENTRY.finditer(earlier + _entry(report))}
    sections = [
        with_repo(release.card, repo_id, release.version).rstrip(),
        _HEADING + "".join(entries.values()),
    ]
    text = "".join(sections)
    return (text + _SEAL.format(release.sources, _hash(text))).encode()


def was_edited(readme: bytes | None) -> bool:
    """Whether this README holds text that no push wrote."""
    return bool(readme) and _unsealed(readme) is None


def _unsealed(readme: bytes | None) -> tuple[str, str] | None:
    """The text and the sources of a README that is just as it was published."""
    match = _SEALED.fullmatch((readme or b"").decode(errors="replace"))
    return (match[1], match[2]) if match and match[3] == _hash(match[1]) else None


def _entry(report: Report) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    passed = ", ".join(result.name for result in report.with_status("passed"))
    lines = [
        f"- **{_plain(f'{report.model} on {report.hardware}')}**, with {_plain(versions)}",
        f"  - Passed: {_plain(passed)}",
        *(
            f"  - Skipped {_plain(result.name)}: {_plain(result.detail)}"
            for result in report.with_status("skipped")
        ),
    ]
    return "\n".join(lines) + "\n"


def _plain(text: str) -> str:
    """`text` on one line, with nothing that Markdown would act on."""
    return re.sub(r"[\\`*<\[]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
