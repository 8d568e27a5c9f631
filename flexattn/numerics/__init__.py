"""How far each implementation of attention is from float64, on your own tensors and mods."""

from flexattn.numerics.comparison import compare
from flexattn.numerics.table import Comparison, Errors

__all__ = ["Comparison", "Errors", "compare"]
