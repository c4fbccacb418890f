"""Calls that run lazily: which calls do, how they are planned, and how one is carried out.

`choice` compares the static trace with a `rehearsal`. `step` records the model (`recording`), finds
a division and a plan for each evaluation (`plans`), and has `runtime/lazy` run them.
"""
