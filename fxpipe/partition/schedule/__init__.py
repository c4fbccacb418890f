"""Pipeline schedules: their actions, the named ones, a validator and a simulator.

Nothing here imports torch or NumPy, so that the command line can list the schedules at once.
"""
