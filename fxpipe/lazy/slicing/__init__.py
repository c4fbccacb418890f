"""For each kind of call: how to compute a part of its outputs from parts of its inputs."""
