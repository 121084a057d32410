from .detect import obstacles as obstacles
from .guide import Guide as Guide
from .guide import guided_by as guided_by
from .intercept import Surrogate as Surrogate
from .searches import RelaxedFrankWolfe as RelaxedFrankWolfe
from .stage import follow_guide as follow_guide
from .stage import is_trusted as is_trusted
from .traceable import smoothed_call as smoothed_call
