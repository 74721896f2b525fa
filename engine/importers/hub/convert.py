"""From a model's folder to its graph in float32, its tokenizer and its card."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from gemmserve.engine.graph.graph import Graph
from gemmserve.engine.graph.operations.elementwise import Softmax
from gemmserve.engine.graph.operations.transformers import GatedActivation, Linear
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.importers.hub.families import FAMILIES
from gemmserve.engine.importers.hub.folder import Checkpoint, Settings
from gemmserve.engine.importers.hub.modules import IDENTITY, SIGMOID, Modules
from gemmserve.engine.importers.hub.network import ACTIVATIONS, Network
from gemmserve.engine.importers.hub.saved import text_graph
from gemmserve.engine.importers.hub.tokenizer import tokenizer_definition
from gemmserve.engine.text.card import MOST_TOKENS, TextCard
from gemmserve.engine.text.lowering import OUTPUT, SCORES

# How `architectures` may end, if no list of modules says what to do with the encoder.
_ENCODERS = ("Model", "ForMaskedLM", "ForPreTraining")
_CLASSIFIER = "ForSequenceClassification"


class Converted(NamedTuple):
    graph: Graph
    products: list[str]  # the encoder's, which may become int8. A head's are few and small
    tokenizer: bytes
    card: TextCard  # its `dimensions` are 1 until the graph has been run


def convert(folder: Path) -> Converted:
    modules = Modules.read(folder)
    config = Settings.read(modules.encoder / "config.json")
    family = config.choose("model_type", FAMILIES)
    config.allow(auto_map=None, quantization_config=None, pruned_heads={})
    tokenizer_settings = Settings.read(modules.encoder / "tokenizer_config.json", optional=True)
    tokenizer = tokenizer_definition(
        modules.encoder,
        tokenizer_settings,
        config.get("model_type", str),
        modules.encoder_settings.get("do_lower_case", bool, False),
    )
    padding = family.padding_token(config)
    limit = _token_limit(config, tokenizer_settings, modules.encoder_settings, padding)
    classifies = not modules.after and _has_classifier(config)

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
    )
    return Converted(net.graph, products, tokenizer, card)


def _token_limit(
    config: Settings, tokenizer: Settings, module: Settings, padding: int | None
) -> int:
    positions = config.get("max_position_embeddings", int, 512)
    positions -= 0 if padding is None else padding + 1
    stated = module.values.get(
        "max_seq_length", tokenizer.values.get("model_max_length", positions)
    )
    if not isinstance(stated, int | float) or min(stated, positions) < 1 or (padding or 0) < 0:
        raise malformed("the model's limit of tokens must be a positive number")
    return int(min(stated, positions, MOST_TOKENS))


def _has_classifier(config: Settings) -> bool:
    name = str(next(iter(config.get("architectures", list, [])), "Model"))
    if not name.endswith((*_ENCODERS, _CLASSIFIER)):
        raise config.refusal("architectures", name, ["embeddings", f"models {_CLASSIFIER}"])
    return name.endswith(_CLASSIFIER)


def _add_scores(net: Network, logits: str, settings: Settings) -> tuple[str, ...]:
    """Returns the labels."""
    config, count = net.config, net.graph.constants[f"{logits}.weight"].shape[0]
    # A cross-encoder may ask for its logits as they are. `raw_scores` gives those.
    for owner, key in (
        (settings, "activation_fn"),
        (config.part("sentence_transformers"), "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    ):
        owner.choose(key, dict.fromkeys([IDENTITY, SIGMOID]), IDENTITY)
    problem = config.get("problem_type", str, "")
    if count == 1 or problem == "multi_label_classification":
        net.add(ACTIVATIONS["sigmoid"], SCORES, logits)
    else:
        net.add(GatedActivation() if problem == "regression" else Softmax(), SCORES, logits)
    net.graph.outputs[SCORES] = None
    names = config.part("id2label")
    return tuple(str(names.values.get(str(index), f"LABEL_{index}")) for index in range(count))


def _prompts(settings: Settings) -> tuple[dict[str, str], str | None]:
    named = settings.part("prompts")
    prompts = {name: named.get(name, str) for name in sorted(named.values)}
    default = settings.get("default_prompt_name", str, "")
    if default and default not in prompts:
        raise unsupported("the model's default_prompt_name is not one of its prompts")
    return prompts, default or None
