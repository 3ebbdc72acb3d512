"""From kernel specs to a project's files, in memory."""

from .kernel import add_kernel, render_layers
from .tree import Settings, render_template, render_tree

__all__ = ["Settings", "add_kernel", "render_layers", "render_template", "render_tree"]
