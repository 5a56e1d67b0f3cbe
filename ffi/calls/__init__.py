"""One launcher for each handler, and the refusal that says which calls it takes."""
