"""From a YAML file to a run. Reading and checking a config imports no torch, so mistakes show at once."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
