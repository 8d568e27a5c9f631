"""The HOPPER backend: warp-specialised Gluon kernels that use TMA and wgmma."""
