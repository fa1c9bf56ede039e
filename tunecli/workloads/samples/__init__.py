"""Inputs for a model: users' samples, and seeded ones."""
