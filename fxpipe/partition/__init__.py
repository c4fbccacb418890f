"""Turns a traced program and some hardware into a `Plan`: cuts, placement and schedule."""
