"""Code that the ops and layers share. It is the same in every package: don't edit it."""
