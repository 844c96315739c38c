from .handlers import load_handlers as load_handlers
from .loading import Document as Document
from .loading import load_config as load_config
from .run import Run as Run
from .schema import Config as Config
from .writing import converted as converted
