"""Join several dumps into one."""


class MissingShardsWarning(UserWarning):
    """A merged dump holds only some shards of a dataset."""
