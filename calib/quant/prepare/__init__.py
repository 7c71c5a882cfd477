"""Rewrite the user's model into the form that quantizes best. What it computes does not change."""
