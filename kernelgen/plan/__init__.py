"""Works out which kernel to write, from the user's request and what the model's twin does."""
