"""The TRITON backend: plain Triton, for any GPU that Triton compiles for."""
