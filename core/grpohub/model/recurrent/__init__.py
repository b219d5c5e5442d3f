"""Recurrent layers on a prefix tree: the gated delta rule, and short causal convolutions."""
