"""Moves weights to and from the disk. `WeightStore` is the runtime's way in.

`loading` gives values to a model that was built on the meta device, from files or from its own
initialisers. `checkpoint` saves and resumes a training run, and writes Hugging Face folders.
"""
