"""A model's inputs: their declared axes, and the sizes that a user gives them."""
