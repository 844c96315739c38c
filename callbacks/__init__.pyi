from .checkpoint import ModelCheckpoint as ModelCheckpoint
from .early_stopping import EarlyStopping as EarlyStopping
from .loggers import CSVLogger as CSVLogger
from .loggers import Logger as Logger
from .loggers import Summary as Summary
from .progress import Progress as Progress
from .signals import StopOnSignal as StopOnSignal
from .tensorboard import TensorBoardLogger as TensorBoardLogger
