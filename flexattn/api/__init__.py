"""The public functions: their arguments, checks and results."""
