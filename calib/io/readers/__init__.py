"""The readers of data. `choosing.py` picks one for a DATA argument."""
