"""Which config each task of a model gets, from logs and the library."""
