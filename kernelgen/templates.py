"""In a clone, this makes the top-level `templates/` importable as `kernelgen.templates`.

A wheel has that folder here, in place of this file.
"""

from pathlib import Path

__path__ = [str(Path(__file__).parents[1] / "templates")]
