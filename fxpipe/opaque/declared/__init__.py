"""Functions whose author says how they treat rows, so that they need no probes.

formula      the notation, and what it says about one call's shapes and axes
declaration  a formula, with the function and the arguments that it is about
registry     `declare_rows`, and finding a function's declaration
libraries    the declarations for flash attention and Liger
traced       what a declaration tells a static trace
"""
