"""Building a dataset of tiles, masks and lists of objects from scenes and their labels. Nothing here imports torch."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
