"""The intermediate representation: a traced model as data, which the rest of fxpipe reads.

graph, sizes, pytree    what is known about a node; symbolic sizes; nested Python values
inputs, trace           one call's arguments; its graph, results and assumptions
layouts, axis_rules     where the batch lies in a value, and where each operator takes an axis
fake_tensors, builder   finding what a call does, and adding it to a graph
evaluator, printer      computing parameter-free nodes; showing a trace
program                 the nodes that a call needs, as prologue, body and tail
rematerialization       the large parameter-free values that each stage builds for itself
"""
