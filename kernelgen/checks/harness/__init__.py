"""What the checks share: the set-up, the models, the layers and their cases."""
