"""Users' own kernels as workloads: from Python, from T1 files, and from recorded times."""
