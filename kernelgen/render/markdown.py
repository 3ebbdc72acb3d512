"""Adding to a card or a README without touching what its owner wrote."""

import re
import textwrap
from collections.abc import Iterable


def as_text(text: str) -> str:
    """`text`, unable to open a code block, a heading, front matter or HTML."""
    text = re.sub(r"([`<\\])", r"\\\1", "\n".join(text.strip().splitlines()))
    return re.sub(r"^([ \t]*)(#|---|===|~~~)", r"\1\\\2", text, flags=re.M)


def add_items(page: str, heading: str, items: Iterable[str]) -> str:
    """`page` with the items that it lacks at the end of the section under `heading`."""
    present = " ".join(page.split())
    new = "".join(
        textwrap.fill(
            item, 100, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False
        )
        + "\n"
        for item in dict.fromkeys(items)
        if item not in present
    )
    if not new:
        return page
    section = re.search(rf"^## {heading}[ \t]*$(.*?)(?=^## |\Z)", page, re.M | re.S | re.I)
    if section is None:
        return f"{page.rstrip()}\n\n## {heading}\n\n{new}"
    gap = "\n" if section[1].strip() else "\n\n"
    before, after = page[: section.end()].rstrip(), page[section.end() :]
    return before + gap + new + ("\n" + after if after else "")
