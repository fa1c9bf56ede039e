"""Checking and timing users' own kernels."""
