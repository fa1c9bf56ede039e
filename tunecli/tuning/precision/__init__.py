"""Choosing each layer's precision from measured error and measured time."""
