"""From a traced program to Triton source: the IR, its analyses and its simplification."""
