"""Detects that a rank has raised, died or stalled, and finds out which rank it was."""
