"""What the checks share: the models, the layers, the cases and the tolerance."""
