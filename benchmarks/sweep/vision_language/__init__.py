"""Every image-text-to-text architecture of transformers, made tiny and fed by its own processor."""
