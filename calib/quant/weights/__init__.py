"""Ways to turn the weights of a layer into integers."""
