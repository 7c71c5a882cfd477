"""Read a model, and answer questions about its graph."""
