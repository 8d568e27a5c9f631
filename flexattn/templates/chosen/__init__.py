"""The kernels for `key_indices`, which HOPPER and TRITON share."""
