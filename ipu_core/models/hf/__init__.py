"""Models of Hugging Face's `transformers`, by name or from scratch. What is built is the library's own model.

Nothing here imports the library until it is needed, since it is an extra.
"""

from .architecture import model_type
from .building import Request, bert, gpt2, pretrained
from .saving import model_files

__all__ = ["Request", "bert", "gpt2", "model_files", "model_type", "pretrained"]
