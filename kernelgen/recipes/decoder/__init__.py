"""A whole layer of a stack, with every stock module and name kept."""
