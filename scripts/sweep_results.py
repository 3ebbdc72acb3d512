"""The types that `sweep.py` covers, its results file, and the page that is written from it."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers.models.auto import modeling_auto as auto

Outcome = tuple[str, str]  # passed, refused or broken; and what was written, or the reason
Row = dict[str, Any]


def _with_classes(*mappings: Mapping[str, Any]) -> list[str]:
    """`type:Class`, with the class from the first mapping that has the type."""
    classes = {kind: name for mapping in reversed(mappings) for kind, name in mapping.items()}
    return [f"{k}:{n if isinstance(n, str) else n[0]}" for k, n in sorted(classes.items())]


GROUPS = {
    "causal": sorted(auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "masked-lm": _with_classes(auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "seq2seq": _with_classes(auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
    "image-text": _with_classes(auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
    "audio": _with_classes(
        auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
        auto.MODEL_FOR_CTC_MAPPING_NAMES,
        auto.MODEL_FOR_RNNT_MAPPING_NAMES,
        auto.MODEL_FOR_TDT_MAPPING_NAMES,
        auto.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES,
        auto.MODEL_FOR_AUDIO_TOKENIZATION_NAMES,
    ),
}
TITLES = {
    "optimize": "`optimize`",
    "decoder-layer": "Decoder layer",
    "generate": "`generate` in a graph",
    "moe-experts": "Experts",
    "fused-loss": "Fused loss",
    "attention": "Attention",
    "norm": "Norm",
    "fusion": "Norm + MLP",
}
_INTRODUCTION = """\
# Model types

What kernelgen does with the model types of Transformers {version}, each at its default config.

- A **twin** is the small model that every proof runs on. It is **whole** if its inputs reach every
  tower. One that isn't is proved on the rest, and takes [example inputs](models.md).
- **passed**: `optimize` wrote a package, which passed every check that loads it.
- **proved**: a package was proved as it was written, and then passed some checks: `loss` for the
  fused loss, at least `kernel-ran`, `logits`, `decode` and `train` for the decoder layer, and the
  `model` group for the others. `chain` is a composed forward with no Triton body.
- **With its mixer** or **convolution**: the layer [fuses that too](mixers.md).
  LFM2's default config has no convolution.
- A checkpoint's config can differ from its type's default: see
  [those that we tried](models.md#published-configs).
- **refused**: nothing was written, for the reason given. **broken**: something was, and a check
  failed, or couldn't judge it because the stock twin disagrees with itself.
- For `generate`, **refused** means that the model decodes eagerly, with stock's results.
- An empty cell wasn't tried. "Checked on" names the release of kernelgen where it is an older one.

To write this page again (add `--gpu` to check on the card):

```sh
python scripts/sweep.py results.jsonl {groups} --try twin
python scripts/sweep.py results.jsonl {tries}
python scripts/sweep.py results.jsonl --table docs/model-types.md
```
"""


def read_rows(results: Path) -> dict[str, Row]:
    rows: dict[str, Row] = defaultdict(dict)
    for row in map(json.loads, results.read_text().splitlines()):
        rows[row["type"]] |= row
    return rows


def table(rows: Mapping[str, Row], version: str) -> str:
    groups = {group: [rows[k] for k in kinds if rows.get(k)] for group, kinds in GROUPS.items()}
    tries = " ".join(f"--try {name}" for name in _tried(groups["causal"]))
    lines = [_INTRODUCTION.format(version=version, groups=" ".join(GROUPS), tries=tries)]
    lines += ["## Summary", "", *_markdown(["Group", "Types", "Twins", "Whole twins"])]
    for group, found in groups.items():
        twins = [row for row in found if _passed(row, "twin")]
        whole = [row for row in twins if not row["idle"]]
        count = len(GROUPS[group])
        shares = [f"{len(part)} ({len(part) / count:.0%})" for part in (twins, whole)]
        lines.append(_line([f"[{group}](#{group})", str(count), *shares]))
    lines += [
        "",
        *_markdown(["Group", "Attempt", "Passed or proved", "Refused", "Broken", "Checked on"]),
    ]
    for group, found in groups.items():
        for name in _tried(found):
            tried = [row for row in found if name in row and _passed(row, "twin")]
            counts = Counter(row[name][0] for row in tried)
            places = Counter(row[f"{name} on"] for row in tried if row[name][0] != "refused")
            where = "; ".join(f"{place} ({count})" for place, count in places.most_common())
            figures = [str(counts[status]) for status in ("passed", "refused", "broken")]
            lines.append(_line([group, TITLES[name], *figures, where]))
    if dense := [row for row in groups["causal"] if row.get("dense")]:
        fused = sum(tuple(row["fusion"]) == ("passed", "norm-mlp") for row in dense)
        lines += ["", f"Of the {len(dense)} causal types in which a norm feeds only a dense MLP,"]
        lines += [f"the fusion passes in Triton for {fused}."]
    for group, found in groups.items():
        names = _tried(found)
        lines += [
            "",
            f"## {group}",
            "",
            *_markdown(["Type", "Twin", *map(TITLES.__getitem__, names)]),
        ]
        lines += [_line(_cells(row, names)) for row in found]
    return "\n".join(lines) + "\n"


def _tried(rows: Sequence[Row]) -> list[str]:
    return [name for name in TITLES if any(name in row for row in rows)]


def _passed(row: Row, name: str) -> bool:
    return name in row and row[name][0] == "passed"


def _cells(row: Row, names: Sequence[str]) -> list[str]:
    kind = f"`{row['type'].partition(':')[0]}`"
    if not _passed(row, "twin"):
        return [kind, _cell(row, "twin"), *[""] * len(names)]
    twin = f"without {', '.join(row['idle'])}" if row["idle"] else "whole"
    return [kind, twin, *(_cell(row, name) if name in row else "" for name in names)]


def _cell(row: Row, name: str) -> str:
    status, detail = row[name]
    text = " ".join(detail.split()).replace("|", "/")
    word = "passed" if row.get(f"{name} in full") else "proved"
    return f"**{word}** ({text})" if status == "passed" else f"{status}: {text}"


def _markdown(titles: Sequence[str]) -> list[str]:
    return [_line(titles), "|---" * len(titles) + "|"]


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"
