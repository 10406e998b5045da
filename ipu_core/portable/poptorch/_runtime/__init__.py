"""Running a traced graph over device iterations, accumulation and replicas."""
