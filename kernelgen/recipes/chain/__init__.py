"""The recipe for any chain of sibling modules. Its forward calls them in order."""
