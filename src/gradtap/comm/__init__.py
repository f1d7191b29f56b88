"""Everything that ranks say to each other.

A *call* is one collective request. All ranks agree on it through the c10d store before any data moves.
"""
