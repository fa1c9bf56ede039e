"""Load and run an artifact."""
