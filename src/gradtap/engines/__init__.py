"""One adapter for each engine. Only here are an engine's private attributes read; see docs/adding-an-engine.md."""
