"""The taint rules of ATen operations, by family. Importing a module registers its rules."""
