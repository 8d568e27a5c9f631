"""Adapters to other libraries. Nothing else in flexattn imports them."""
