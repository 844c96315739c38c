"""Finding the features that GDAL would leave out of a GeoJSON file without a word."""

import json
import re
from pathlib import Path
from typing import Any

from .errors import DataError


def check_feature_types(path: str) -> None:
    text = Path(path).read_bytes()
    # Counting is quick, and the file is parsed only if the counts disagree.
    declared = sum(1 for _ in re.finditer(rb'"type"\s*:\s*"Feature"', text))
    if declared >= max(text.count(b'"geometry"'), text.count(b'"coordinates"')):
        return
    try:
        if path.lower().endswith(".geojsonl"):
            # Here GDAL also takes bare geometries, and a type in any letter case.
            items = [_outline(line.strip(b"\x1e")) for line in text.splitlines() if line.strip()]
            kinds = [item.get("type") if "geometry" in item else "Feature" for item in items]
            kinds = ["Feature" if str(kind).lower() == "feature" else kind for kind in kinds]
        else:
            root = _outline(text)
            items = root["features"] if root.get("type") == "FeatureCollection" else []
            kinds = [item.get("type") for item in items if isinstance(item, dict)]
    except (ValueError, RecursionError, KeyError):
        return  # GDAL has read it, and is more lenient about syntax.
    if wrong := [number for number, kind in enumerate(kinds) if kind != "Feature"]:
        others = f", as would {len(wrong) - 1} more" if len(wrong) > 1 else ""
        raise DataError(
            f'{path}: feature {wrong[0] + 1} has the "type" {json.dumps(kinds[wrong[0]])} where "Feature" is needed, '
            f"so it would be left out{others}"
        )


def _outline(text: bytes) -> Any:
    """The objects without their coordinates and properties, which would fill the memory."""
    return json.loads(
        text, object_hook=lambda node: {k: node[k] for k in ("type", "features", "geometry") if k in node}
    )
