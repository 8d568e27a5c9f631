"""The three backends, `hopper`, `portable` and `tiled`, and the kernel parts that the first two have in `common`."""
