"""Predict from the dump alone how much of each rounding error reaches the model's outputs.

`gains` goes backwards through the graph, by the `rules` of each operator. `harm` prices a rounding with those gains.
The figures rank and choose well, but are too hopeful to be shown as a model's accuracy.
"""
