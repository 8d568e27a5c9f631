"""The compiler's back end: FX graphs to scalar IR, IR to Triton source, and launching templates around that source."""
