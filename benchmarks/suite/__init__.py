"""fxpipe against other pipeline libraries; docs/benchmarks.md has the method and the results."""
