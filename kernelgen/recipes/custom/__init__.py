"""The recipe for any class: a starting point for a kernel of your own."""
