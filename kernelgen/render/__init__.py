"""From kernel specs to a project's files, in memory."""

from .kernel import add_kernel
from .tree import Files, Settings, render_tree

__all__ = ["Files", "Settings", "add_kernel", "render_tree"]
