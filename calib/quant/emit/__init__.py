"""Turn a plan into a model. Nothing here decides anything."""
