"""The self-contained page: no script, and nothing fetched."""
