"""Turns a plan into one static list of instructions for each rank. `lower.py` lists the passes."""
