"""Everything that touches files other than models."""
