"""What a model is trained to do: its loss and its metrics."""
