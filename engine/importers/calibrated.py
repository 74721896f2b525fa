"""Replaces a float32 model of any format with its 8-bit graph, if that is faithful enough."""

from __future__ import annotations

import json
import logging

import numpy as np

from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.graph.graph import held
from gemmserve.engine.images.stored import card_member, image_card
from gemmserve.engine.importers.formats import read_graph
from gemmserve.engine.importers.options import ImportOptions, needs_no_calibration
from gemmserve.engine.importers.saved import graph_members
from gemmserve.engine.quantizer.calibration import quantize
from gemmserve.engine.quantizer.report import REPORT
from gemmserve.engine.text.stored import CARD
from gemmserve.kernels.buffers import UINT8, Array

log = logging.getLogger("gemmserve")


def calibrated(members: dict[str, Array], options: ImportOptions) -> dict[str, Array]:
    if CARD in members:
        raise needs_no_calibration()
    assert options.calibrate is not None
    graph = read_graph({key: held(array) for key, array in members.items()})
    card = image_card(members)
    kept, may_widen = options.keep_float or (), options.precision == "auto"
    graph, report = quantize(graph, card, options.calibrate, kept, may_widen)
    if report.fidelity < options.min_fidelity:
        raise GemmserveError(
            f"in int8 the model's fidelity is under {options.min_fidelity:g}; calibrate on more "
            "inputs, name the worst layers in --keep-float, or lower --min-fidelity\n"
            f"{report}",
            "invalid",
            "min_fidelity",
        )
    log.info("%s", report)
    text = json.dumps(report.model_dump(), sort_keys=True, separators=(",", ":"))
    members = graph_members(graph) | {REPORT: np.frombuffer(text.encode(), UINT8)}
    if not card:
        return members
    precision = {"precision": "mixed" if report.kept_float else "int8"}
    return members | card_member(card.model_copy(update=precision | {"widened": report.kept_float}))
