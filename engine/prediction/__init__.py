"""Running a trained model over arrays, scenes and batches of files.

The public names are listed in __init__.pyi and load on first use, because their libraries take seconds to import.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
