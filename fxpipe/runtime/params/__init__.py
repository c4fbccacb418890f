"""Where the parameters and buffers are, and how a step and an optimizer get at them."""
