"""The readers of data. `table.py` picks one for a DATA argument."""
