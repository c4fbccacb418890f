"""Batches of images and text, made by a vision-language architecture's own processor.

Only the processor knows how an image is resized, tiled and given its placeholder tokens.
"""
