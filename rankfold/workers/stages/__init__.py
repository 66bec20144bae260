"""One file for each stage. A step is a plain function whose first argument is the worker."""
