"""The plan, and the `.tcm` file."""
