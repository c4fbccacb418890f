"""Foreign calls: those whose inside a lazy recording cannot see. Each becomes one `Call`.

calls            `ForeignCalls`, to which the recorder hands them
target           what such a call runs
declared         functions with a declaration (see `fxpipe.opaque.declared`)
probed           other custom functions and operators, and expert layers. It uses:
  probing          puts the questions to `fxpipe.opaque`, for all sizes at once
  probed_state     guards the Python state that the probes have seen
  size_patterns    guesses which axes of a call's tensors are rows and tokens
attached_losses  functions that pass a tensor on, and give a loss a gradient on the way back
padding          flash attention's functions for padding, as plain indexing
flex             flex attention. It uses:
  flex_mods        makes a `mask_mod` or a `score_mod` independent of the tensors that it holds
"""
