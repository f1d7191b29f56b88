"""The gradient log: its format, what is found in it, and the loggers that get its figures too."""
