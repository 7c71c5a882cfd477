"""The passes for a target on which every operator runs in integers, as on an NPU."""
