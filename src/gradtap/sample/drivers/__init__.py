"""One module an engine, which trains a model as that engine's own manual says. Only the ranks import them."""
