"""The tuning loop, written once for tune and resume."""
