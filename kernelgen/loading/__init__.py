"""Opening a package, from a folder or the Hub, and loading a model with it."""
