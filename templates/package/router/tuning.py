"""Launch settings. One warp for each token needs no shared memory."""

from .._support.backend import INTERPRETED

# The interpreter's time grows with the number of programs.
SETTINGS = {"ROWS": 64, "num_warps": 16} if INTERPRETED else {"ROWS": 1, "num_warps": 1}
