from .examples import transfer as transfer
