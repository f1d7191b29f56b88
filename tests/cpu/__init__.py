"""Stand-ins for what engines expect of a GPU, so that their own code runs unmodified on a CPU."""
