"""For a package that `--from` wrote: the checks that take the place of those of the same names."""
