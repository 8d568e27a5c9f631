"""The entry points of SDPA and of flash-attn 2, as adapters over the three attention calls."""
