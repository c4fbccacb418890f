"""The Python state that a model's code can reach: attributes, closures, globals and generators.

A graph holds only torch calls, so this package finds, compares and undoes everything else that a
`forward` reads or writes.

    containers    reads and writes any mutable container as a dictionary
    traversal     the walk over objects that `watcher` and `reachable` share
    watcher       the state that traces and probes watch: snapshots, differences, restoring
    reachable     the state that a running step watches, named alike in every process
    guard         checks that the state which an opaque module reads has not changed
    rollback      saves the watched state before each replay, and restores it
    sentinels     placeholders for values that traced code must not use
    call_monitor  a profile hook that sees effects such as printing, and newly running code
    call_stack    finds the model's source line in a call stack
    code_origin   tells the user's code from that of libraries
"""
