from .data import load_data as load_data
from .models import load_model as load_model
from .preprocessing import Preprocessing as Preprocessing
from .requests import ModelRequest as ModelRequest
