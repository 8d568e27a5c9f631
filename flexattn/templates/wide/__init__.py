"""The Hopper forward for heads wider than 256, such as latent attention's."""
