"""Where values come from: an engine's gradients, its weights, or a copy of either. Operations work on any source."""
