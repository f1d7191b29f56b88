"""One attachment as it follows the training: its lifecycle, its hooks and what it keeps."""
