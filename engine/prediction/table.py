"""Copying a run's layers into a PostGIS table. They are files first, so a server that goes away costs no prediction."""

import logging

import shapely

from engine.prediction.plan import Order, Report
from imagery import redact
from imagery.postgis import SceneKey, open_table

log = logging.getLogger(__name__)


def copy_layers(order: Order, address: str, report: Report) -> None:
    """Those that an earlier run finished are copied too: only the table knows whether it has them."""
    finished = [path for path in (*report.skipped, *report.written) if path in order.layers]
    with open_table(address) as table:
        for path in finished:
            # Rows belong to sheets, so that the next run may join the same sheets in another way.
            sheets = [sheet for sheet in order.layers[path] if sheet.name not in report.failed]
            scenes = {SceneKey.of(sheet): sheet.grid.footprint() for sheet in sheets}
            # One district's run leaves the rows of another.
            area = order.area and shapely.union_all(
                [shape for sheet in sheets for shape in order.area.near(sheet.grid)]
            )
            table.replace(path, scenes, area)
    log.info("%s has the polygons of %d layer%s.", redact(address), len(finished), "s" * (len(finished) != 1))
