"""A small typed kernel builder that renders LLVM IR."""
