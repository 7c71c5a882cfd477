"""The public functions, in one module for each verb."""
