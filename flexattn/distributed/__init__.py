"""Attention across the ranks of a `DeviceMesh`. `flex_attention` itself takes DTensors."""

from flexattn.distributed.context import context_parallel_attention

__all__ = ["context_parallel_attention"]
