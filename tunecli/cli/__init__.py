"""The commands. Only this folder prints or exits."""
