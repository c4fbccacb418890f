"""Exports the stages as a Python package that needs only torch and safetensors."""
