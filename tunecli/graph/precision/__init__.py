"""Layers in fewer bits: those that a model arrives with, and those that the tuner chooses."""
