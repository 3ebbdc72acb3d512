"""This kernelgen's version, and the wrong results that each version fixed in generated code."""

from packaging.version import Version

VERSION = "0.3.0"
FIRST_VERSION = "0.1.0"  # wrote format 1, which doesn't record a version

# A release that fixes a wrong result in shipped code adds a line here.
_FIXES = {
    "0.2.0": "second derivatives, cached launches, and loading and saving checkpoints",
    "0.3.0": "replaced functions, changed settings, shallow copies, mixed dtypes, hooked logits, "
    "derived comparisons in 16 bits and later models in the process",
}


def fixes_since(version: str) -> list[str]:
    return [fix for fixed_in, fix in _FIXES.items() if Version(version) < Version(fixed_in)]
