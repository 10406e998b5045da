"""PopTorch's logger."""

import logging

logger = logging.getLogger("poptorch::python")
