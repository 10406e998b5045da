"""What Poplar's compiler and profiler would say of a model's memory and pipeline, estimated without them."""

from .chips import CHIPS, MIB
from .estimate import Estimate, Estimator, Load, Setting, Stage
from .measured import Measured
from .optimizers import Storage, optimizer_storage
from .page import REPORT, report_page
from .survey import Survey
from .tracing import rehearse_inference, take_survey

__all__ = [
    "CHIPS",
    "MIB",
    "REPORT",
    "Estimate",
    "Estimator",
    "Load",
    "Measured",
    "Setting",
    "Stage",
    "Storage",
    "Survey",
    "optimizer_storage",
    "rehearse_inference",
    "report_page",
    "take_survey",
]
