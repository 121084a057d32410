from .examples import transfer as transfer
from .folder import RunFolder as RunFolder
from .resume import completed as completed
