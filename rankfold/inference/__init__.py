"""Using a checkpoint, dense or compressed: what `rankfold eval` and `rankfold generate` do."""
