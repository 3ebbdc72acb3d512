"""The head and the cross-entropy of a language model, fused for training."""
