"""The forward for few queries, and for a paged cache. It is plain Triton, and serves HOPPER and TRITON alike."""
