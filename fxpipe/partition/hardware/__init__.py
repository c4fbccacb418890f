"""Devices and links, described or present, and the memory that a plan may use on them."""
