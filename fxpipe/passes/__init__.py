"""Functions from trace to trace. `manager.PASSES` lists them in order."""
