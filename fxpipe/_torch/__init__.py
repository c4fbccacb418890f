"""Low-level helpers around torch itself. Nothing here knows about graphs, plans or ranks."""
