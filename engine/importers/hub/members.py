"""What is stored of a text model: its card, its tokenizer, its graph and the graph's weights."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from gemmserve.engine.errors import GemmserveError, invalid
from gemmserve.engine.graph.graph import Graph
from gemmserve.engine.graph.refusals import malformed
from gemmserve.engine.importers.formats import FORMAT
from gemmserve.engine.importers.hub.convert import convert
from gemmserve.engine.importers.hub.int8 import add_int8_weights, with_int8
from gemmserve.engine.importers.hub.precision import Choice, Trials, choose_products
from gemmserve.engine.importers.hub.probes import probe_texts
from gemmserve.engine.importers.hub.saved import GRAPH, json_bytes, load_graph, save_graph
from gemmserve.engine.importers.options import IMAGE_OPTIONS, ImportOptions
from gemmserve.engine.text.stored import CARD, TOKENIZER
from gemmserve.engine.text.tokens import Tokenizer
from gemmserve.kernels.backend import NotFiniteError
from gemmserve.kernels.buffers import UINT8, Array, Constant
from gemmserve.kernels.cpu import CpuBackend, default_float_mode


def collect_text(path: Path, options: ImportOptions) -> dict[str, Array]:
    for field in options.given(IMAGE_OPTIONS):
        raise invalid(field, "is for a model that takes images")
    if options.calibrate is not None:
        raise invalid("calibrate", "is not for transformers, whose int8 needs none; leave it out")
    with default_float_mode(), closing(CpuBackend()) as backend:
        graph, products, definition, card = convert(path)
        tokenizer, trials = Tokenizer(definition, card), Trials(graph, backend)
        encode = partial(tokenizer.encode, probe_texts(card.task), truncate=True)
        probes = encode(prompt=tokenizer.prompt(None))
        try:
            dimensions = trials.run(next(probes.split(1))).shape[1]
            choice = Choice([], None)
            if options.precision != "float32":
                add_int8_weights(graph, trials.input_powers(encode(), products), backend)
                choice = choose_products(trials, probes, products, options.precision == "auto")
        except NotFiniteError:
            raise malformed("the model's numbers overflow float32") from None
        except GemmserveError as error:  # of weights whose shapes do not fit each other
            raise GemmserveError(str(error), error.code, "model") from None
    widened = [name for name in products if name not in choice.int8] if choice.int8 else []
    found = {
        "dimensions": dimensions,
        "truncate": options.truncate,
        "source": options.source,
        "revision": options.revision,
        "precision": "mixed" if widened else "int8" if choice.int8 else "float32",
        "widened": tuple(widened),
        "fidelity": choice.fidelity,
    }
    nodes, weights = save_graph(with_int8(graph, choice.int8))
    card_text = json_bytes(card.model_copy(update=found).model_dump())
    files = {FORMAT: b"text", CARD: card_text, TOKENIZER: definition, GRAPH: nodes}
    return {key: np.frombuffer(text, UINT8) for key, text in files.items()} | weights


def read(members: Mapping[str, Constant]) -> Graph:
    if not {CARD, TOKENIZER} <= members.keys():
        raise malformed(f"a text model needs its {CARD} and its {TOKENIZER}")
    return load_graph(members)
