"""`watch`, `guard` and `audit`. Each is a `Monitor`, which is given the record of each step."""
