"""Many runs, and their comparison. Only the processes that run jobs import torch."""
