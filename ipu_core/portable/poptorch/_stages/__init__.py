"""A pipeline whose stages are spread over several processes. PopTorch has nothing like it."""
