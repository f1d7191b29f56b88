"""The audit, which needs no reference run: a sketch is linear, so it serves as a checksum of the gradient.

`witness` takes sketches on one rank as a step goes by. `sheet` adds up those of all ranks in one collective. The other
modules each judge one aspect of the sheet, and `auditor` runs them.
"""
