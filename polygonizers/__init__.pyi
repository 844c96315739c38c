from .metrics import PolygonTally as PolygonTally
from .metrics import compare_layers as compare_layers
from .metrics import compare_polygons as compare_polygons
from .metrics import score_polygons as score_polygons
