from .events import Event as Event
from .events import Handler as Handler
from .events import on as on
from .parameter_groups import parameter_groups as parameter_groups
from .schedules import Schedule as Schedule
from .scores import Scores as Scores
from .settings import Settings as Settings
from .state import State as State
from .task import Step as Step
from .task import Task as Task
from .trainer import Trainer as Trainer

__version__: str
