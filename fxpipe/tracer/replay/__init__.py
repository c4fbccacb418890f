"""Checks at every call that a trace still holds, by running the model's Python again.

Tracing writes the model's torch calls on a *tape*. A *replay* runs the Python against that tape,
and computes nothing. Any change that matters shows as a different call.

    lookup         the entry point: finds the cached trace that holds for a call
    value_guards   checks the tensor values that the traced Python branched on
    replayer       one replay
    matcher        compares a call with one on the tape, where they are not plainly equal
    tape           the tape, and the signatures of calls
    tape_writer    writes the tape while the model is traced
    python_writes  finds the writes to Python state that a replay would get wrong
    replayable     a trace together with its tape and its guard on Python state
    overrides      the builtins and module calls that are replaced while the Python runs
"""
