"""Pictures, and the steps that bring them to what a model takes."""
