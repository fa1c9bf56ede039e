"""Shapes over open sizes: the operators' rules, and the ranges that they imply."""
