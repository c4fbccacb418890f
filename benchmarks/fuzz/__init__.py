"""Random programs, compared with the unsplit model. See docs/testing.md."""
