"""Control flow: If, Loop, Scan and sequences."""
