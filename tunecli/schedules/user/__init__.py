"""Users' own kernels: their spaces, and building them."""
