"""The costs of a model that has no graph, counted module by module while its own code runs."""
