"""Strategies, the cost model and the task scheduler."""
