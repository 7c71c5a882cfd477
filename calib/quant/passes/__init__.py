"""The passes that fill in a plan. `pipeline` gives their order."""
