from .api import export as export
from .importing import import_model as import_model
