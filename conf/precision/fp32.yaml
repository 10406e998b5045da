compute: float32
weights: float32
