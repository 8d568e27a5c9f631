"""Kernel code that the portable and the Hopper templates share. It is plain Triton, which Gluon can call."""
