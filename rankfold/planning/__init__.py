"""What follows from a job and the model's shapes alone: targets, memory, time and refusals."""
