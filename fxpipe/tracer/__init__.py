"""Records a model as a `torch.fx` graph, caches the traces, and checks that they still hold."""
