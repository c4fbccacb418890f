"""Runs the body of a `Division` on the pipeline's stages, under the executor of traced programs."""
