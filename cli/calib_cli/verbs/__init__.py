"""One module for each verb, holding a function of the same name."""
