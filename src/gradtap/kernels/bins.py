"""The bins of a histogram, which every way of counting shares."""

LOWEST, HIGHEST = -40, 16
"""The powers of two at which the first bin ends and the last begins."""

BINS = HIGHEST - LOWEST + 2
"""For each sign."""
