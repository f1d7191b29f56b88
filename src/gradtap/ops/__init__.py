"""The operations, each written once, on pieces.

Most come in two halves. The constructor runs inside a `Call`: it checks arguments and allocates, and must not
communicate. The methods run after the agreement, and move the data.
"""
