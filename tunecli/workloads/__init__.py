"""A path, a built-in name or an operator spec becomes a program."""
