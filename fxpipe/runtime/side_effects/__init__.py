"""Makes the user's code inside a stage behave as it does in the unsplit model.

Opaque modules and custom autograd functions run as ordinary Python, on a worker thread or in
another process. This package gives them the caller's thread-local state, detects writes that the
plan did not allow for, undoes such a step, and copies what they write to the other processes.
"""
