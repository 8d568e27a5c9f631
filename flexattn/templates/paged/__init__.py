"""A paged cache: which kernel takes which sequences, and the work list of those with many queries."""
