"""Arithmetic on local tensors. Nothing here knows of parameters, engines or other ranks."""
