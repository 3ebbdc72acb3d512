"""One folder a recipe: how to match a module, plan its kernel and render its layer."""
