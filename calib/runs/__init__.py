"""Long runs: keeping their progress, resuming them, and spreading them over a cluster."""
