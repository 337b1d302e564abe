"""Ferry's part in the graphs of `torch.compile`. Only this package knows its internals."""
