"""The TORCH backend: attention tile by tile in PyTorch operations, for any device."""
