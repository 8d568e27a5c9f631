"""What `torch.compile` and AOTInductor need."""
