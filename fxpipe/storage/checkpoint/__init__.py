"""Saves a training run from any layout and resumes it on any other; writes model folders."""
