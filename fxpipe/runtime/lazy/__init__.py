"""Runs calls lazily: when to, how they are planned, and how their values are computed."""
