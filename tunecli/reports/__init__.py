"""Tables, HTML and CSV from a summary."""
