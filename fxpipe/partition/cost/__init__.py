"""The cost model: the seconds and bytes of a program's units, estimated or measured."""
