"""The readers of data.

`choosing.py` picks a reader for a DATA argument. A reader gives items (`source.py`), each of which it fits to the
model's inputs (`fitting.py`); `selection.py` and `batching.py` then make samples of them. The subfolders hold what is
particular to one kind of data, and `folders.py`, `lists.py` and `iterables.py` the ways of naming many items.
"""
