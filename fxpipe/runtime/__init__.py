"""Runs a model's stages under a plan, and returns the unsplit model's results.

pipeline -> engine -> program_cache (trace and plan) -> lowering -> execution, on a runner
"""
