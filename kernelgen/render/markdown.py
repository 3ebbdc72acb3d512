"""Adding to a card or a README without touching what its owner wrote."""

import re
import textwrap
from collections.abc import Iterable


def as_text(text: str) -> str:
    """Escaped, so that it can't start code, a heading, front matter, HTML or a conflict mark."""
    text = re.sub(r"([`<\\])", r"\\\1", "\n".join(text.strip().splitlines()))
    return re.sub(r"^([ \t]*)(#|>|---|===|~~~)", r"\1\\\2", text, flags=re.M)


def unescaped(markdown: str) -> str:
    """The inverse of `as_text`."""
    return re.sub(r"\\([`<\\#>=~-])", r"\1", markdown)


def add_items(page: str, heading: str, items: Iterable[str]) -> str:
    """Append the items that `page` doesn't have yet to the list under `heading`."""
    present = " ".join(page.split())
    new = "".join(
        textwrap.fill(
            item, 100, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False
        )
        + "\n"
        for item in dict.fromkeys(items)
        if item not in present
    )
    return add_text(page, heading, new) if new else page


def add_text(page: str, heading: str, new: str) -> str:
    """At the end of the section under `heading`."""
    # A comment in a code block can look like a heading.
    prose = re.sub(r"^```.*?^```", lambda code: "`" * len(code[0]), page, flags=re.M | re.S)
    section = re.search(rf"^## {heading}[ \t]*$(.*?)(?=^## |\Z)", prose, re.M | re.S | re.I)
    if section is None:
        return f"{page.rstrip()}\n\n## {heading}\n\n{new}"
    last_block = section[1].strip().rpartition("\n\n")[2]
    gap = "\n" if last_block.startswith("- ") and new.startswith("- ") else "\n\n"
    before, after = page[: section.end()].rstrip("\n"), page[section.end() :]
    return before + gap + new + ("\n" + after if after else "")
