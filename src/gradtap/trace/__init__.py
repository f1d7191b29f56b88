"""Seeing what a script computes, operation by operation. Only `gradtap check` does that, since it slows a step down.

The `Tracer` tells `Observer`s of each module, operation and backward. `flow`, `origins` and `slopes` work out from that
what depends on what, where a NaN began, and whether a backward is the derivative of its forward.
"""
