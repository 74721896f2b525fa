"""From a text model's folder to its graph in float32, its tokenizer and its card."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from gemmserve.engine.graph.graph import Graph
from gemmserve.engine.graph.operations.layers.softmax import Softmax
from gemmserve.engine.graph.operations.transformers.encoder import GatedActivation, Linear
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.importers.hub.families import FAMILIES, IMAGE_FAMILIES
from gemmserve.engine.importers.hub.folder import (
    UNALTERED,
    Checkpoint,
    Settings,
    has_classifier,
    refuse_adapter,
)
from gemmserve.engine.importers.hub.modules import IDENTITY, SIGMOID, Modules
from gemmserve.engine.importers.hub.network import ACTIVATIONS, Family, Network
from gemmserve.engine.importers.hub.saved import json_bytes, text_graph
from gemmserve.engine.importers.hub.tokenizer import read_tokenizer
from gemmserve.engine.text.card import MOST_TOKENS, TextCard
from gemmserve.engine.text.lowering import OUTPUT, SCORES

_CLASSIFIER = "ForSequenceClassification"
_PRETRAINING = ("ForMaskedLM", "ForPreTraining")  # heads that are dropped, to leave embeddings


class Converted(NamedTuple):
    graph: Graph
    products: list[str]  # the encoder's, which may become int8. A head's are few and small
    tokenizer: bytes
    card: TextCard  # its `dimensions` are 1 until the graph has been run


def read_settings(folder: Path) -> tuple[Modules, Settings, Family]:
    """Refuses most of what cannot run, and needs neither the weights nor the tokenizer."""
    modules = Modules.read(folder)
    refuse_adapter(modules.encoder)
    config = Settings.read(modules.encoder / "config.json")
    if (kind := config.get("model_type", str)) not in FAMILIES:
        raise config.refusal("model_type", kind, [*FAMILIES, *IMAGE_FAMILIES])
    config.allow(**UNALTERED, is_causal=False)
    return modules, config, FAMILIES[kind]


def convert(folder: Path) -> Converted:
    modules, config, family = read_settings(folder)
    tokenizer_settings = Settings.read(modules.encoder / "tokenizer_config.json", optional=True)
    lowercase = modules.encoder_settings.get("do_lower_case", bool, False)
    tokenizer = read_tokenizer(modules.encoder, tokenizer_settings, config, lowercase)
    padding = family.padding_token(config)
    limit = _token_limit(config, tokenizer_settings, modules.encoder_settings, padding)
    classifies = not modules.after and has_classifier(config, _CLASSIFIER, _PRETRAINING)

    net = Network(text_graph(), config, Checkpoint(modules.encoder, family.prefixes), limit)
    x = family.encode(net)
    products = [node.output for node in net.graph.nodes if isinstance(node.operation, Linear)]
    x = family.classify(net, x) if classifies else modules.embed(net, x)
    net.graph.outputs[net.add(GatedActivation(), OUTPUT, x)] = None
    labels = _add_scores(net, x, modules.settings) if classifies else ()
    prompts, default_prompt = _prompts(modules.settings)
    card = TextCard(
        task="embed" if not labels else "rerank" if len(labels) == 1 else "classify",
        dimensions=1,
        max_tokens=limit,
        normalize=modules.normalize,
        prompts=prompts,
        default_prompt=default_prompt,
        labels=labels,
        padding_token=padding,
        token_types=tokenizer.gives_types,
    )
    return Converted(net.graph, products, json_bytes(tokenizer.json), card)


def _token_limit(
    config: Settings, tokenizer: Settings, module: Settings, padding: int | None
) -> int:
    positions = config.get("max_position_embeddings", int, 512)
    positions -= 0 if padding is None else padding + 1
    stated = tokenizer.values.get("model_max_length", tokenizer.values.get("max_len", positions))
    stated = module.values.get("max_seq_length", stated)
    if not isinstance(stated, int | float) or min(stated, positions) < 1:
        raise malformed("the model's limit of tokens must be a positive number")
    return int(min(stated, positions, MOST_TOKENS))


def _add_scores(net: Network, logits: str, settings: Settings) -> tuple[str, ...]:
    """Returns the labels."""
    config, count = net.config, net.graph.constants[f"{logits}.weight"].shape[0]
    # A cross-encoder may name an activation, and the last of these wins. Asking for none leaves
    # the scores as they would be, since `raw_scores` gives the logits.
    named = IDENTITY
    for owner, key in (
        (config, "sbert_ce_default_activation_function"),
        (config.part("sentence_transformers"), "activation_fn"),
        (settings, "activation_fn"),
    ):
        named = owner.choose(key, {IDENTITY: IDENTITY, SIGMOID: SIGMOID}, named)
    problem = config.get("problem_type", str, "")
    if count == 1 or named == SIGMOID or problem == "multi_label_classification":
        net.add(ACTIVATIONS["sigmoid"], SCORES, logits)
    else:
        net.add(GatedActivation() if problem == "regression" else Softmax(), SCORES, logits)
    net.graph.outputs[SCORES] = None
    names = config.part("id2label")
    return tuple(str(names.values.get(str(index), f"LABEL_{index}")) for index in range(count))


def _prompts(settings: Settings) -> tuple[dict[str, str], str | None]:
    named = settings.part("prompts")
    prompts = {name: named.get(name, str, "") for name in sorted(settings.get("prompts", dict, {}))}
    default = settings.get("default_prompt_name", str, "")
    if default and default not in prompts:
        raise unsupported("the model's default_prompt_name is not one of its prompts")
    return prompts, default or None
