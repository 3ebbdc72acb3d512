"""The recipes. This folder mirrors a generated package, so its code runs and is tested in place.

Each subfolder is one recipe. `recipe.py` and the `.jinja` files stay here; the rest is copied.
"""
