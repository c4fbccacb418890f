"""A graph and a plan become Python source: one module per stage, to run or to export."""
