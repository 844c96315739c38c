"""Copying a run's layers into a PostGIS table. They are files first, so a server that goes away costs no prediction."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from engine.prediction.plan import Report
from imagery import Raster, redact
from imagery.postgis import open_table, scene_name

log = logging.getLogger(__name__)


def copy_layers(layers: Mapping[Path, Sequence[Raster]], address: str, report: Report) -> None:
    """Those that an earlier run finished are copied too: only the table knows whether it has them."""
    finished = [path for path in (*report.skipped, *report.written) if path in layers]
    with open_table(address) as table:
        for path in finished:
            # Rows belong to sheets, so that the next run may join the same sheets in another way.
            sheets = [sheet for sheet in layers[path] if sheet.name not in report.failed]
            table.replace(path, {scene_name(sheet.source): sheet.grid.footprint() for sheet in sheets})
    log.info("%s has the polygons of %d layer%s.", redact(address), len(finished), "s" * (len(finished) != 1))
