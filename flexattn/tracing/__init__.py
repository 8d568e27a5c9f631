"""From Python mods to a program, and from a program to FX graphs of the mods and of `score_mod`'s backward."""
