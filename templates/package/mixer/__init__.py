"""Token mixers with a state in the cache: the gated delta rule, Mamba-2 and short convolutions."""
