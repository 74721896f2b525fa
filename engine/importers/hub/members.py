"""What is stored of a text model: its card, its tokenizer, its graph and the graph's weights."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np

from gemmserve.engine.errors import invalid
from gemmserve.engine.graph.graph import Graph
from gemmserve.engine.graph.refusals import malformed
from gemmserve.engine.importers.formats import FORMAT
from gemmserve.engine.importers.hub.convert import convert
from gemmserve.engine.importers.hub.fallback import trial_backend
from gemmserve.engine.importers.hub.int8 import add_int8_weights, with_int8
from gemmserve.engine.importers.hub.precision import Trials, int8_products
from gemmserve.engine.importers.hub.probes import probe_texts
from gemmserve.engine.importers.hub.saved import GRAPH, json_bytes, load_graph, save_graph
from gemmserve.engine.importers.options import IMAGE_OPTIONS, ImportOptions, needs_no_calibration
from gemmserve.engine.text.stored import CARD, TOKENIZER
from gemmserve.engine.text.tokens import Tokenizer
from gemmserve.kernels.buffers import UINT8, Array, Constant


def collect_text(path: Path, options: ImportOptions) -> dict[str, Array]:
    for field in options.given(IMAGE_OPTIONS):
        raise invalid(field, "is for a model that takes images")
    if options.calibrate is not None:
        raise needs_no_calibration()
    with trial_backend() as backend:
        graph, products, definition, card = convert(path)
        tokenizer, trials = Tokenizer(definition, card), Trials(graph, backend)
        encode = partial(tokenizer.encode, probe_texts(card.task), truncate=True)
        probes = encode(prompt=tokenizer.prompt(None))
        dimensions = trials.run(next(probes.split(1))).shape[1]
        int8, fidelity = list[str](), None
        if options.precision != "float32":
            add_int8_weights(graph, trials.input_powers(encode(), products), backend)
            int8, fidelity = int8_products(trials, probes, products, options.precision == "int8")
    widened = [name for name in products if name not in int8] if int8 else []
    found = {
        "dimensions": dimensions,
        "truncate": options.truncate,
        "source": options.source,
        "revision": options.revision,
        "precision": "mixed" if widened else "int8" if int8 else "float32",
        "widened": tuple(widened),
        "fidelity": fidelity,
    }
    nodes, weights = save_graph(with_int8(graph, int8))
    card_text = json_bytes(card.model_copy(update=found).model_dump())
    files = {FORMAT: b"text", CARD: card_text, TOKENIZER: definition, GRAPH: nodes}
    return {key: np.frombuffer(text, UINT8) for key, text in files.items()} | weights


def read(members: Mapping[str, Constant]) -> Graph:
    if not {CARD, TOKENIZER} <= members.keys():
        raise malformed(f"a text model needs its {CARD} and its {TOKENIZER}")
    return load_graph(members)
