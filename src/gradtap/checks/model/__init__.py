"""The checks of the model and the loss, one in each file."""
