"""Parse and detect a target, compile IR for it, load and launch."""
