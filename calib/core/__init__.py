"""Plain data and arithmetic, on NumPy alone."""
