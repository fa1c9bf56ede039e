"""Templates: each declares its space, default and features beside the code it emits."""
