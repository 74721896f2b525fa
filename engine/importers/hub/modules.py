"""What sentence-transformers adds to a model: its list of modules, its pooling and its prompts."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gemmserve.engine.graph.operations.movement.rearranging import Concat
from gemmserve.engine.graph.refusals import malformed, quoted, unsupported
from gemmserve.engine.importers.hub.folder import Checkpoint, Settings, read_json, within
from gemmserve.engine.importers.hub.network import ACTIVATIONS, Network
from gemmserve.kernels.transformer_steps import Pooling

_POOLINGS = {
    "cls": Pooling.FIRST,
    "max": Pooling.MAX,
    "mean": Pooling.MEAN,
    "mean_sqrt_len_tokens": Pooling.ROOT_MEAN,
    "lasttoken": Pooling.LAST,
}
# Older files have a flag for each mode. Several are joined in this order.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATION = "torch.nn.modules.activation."
IDENTITY, SIGMOID = "torch.nn.modules.linear.Identity", _ACTIVATION + "Sigmoid"
_DENSE_ACTIVATIONS = {IDENTITY: None} | {
    _ACTIVATION + name: ACTIVATIONS[name.lower()] for name in ("Tanh", "ReLU", "GELU", "Sigmoid")
}
_WIRING = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding"}
# What the first module may say of its task, with the output that it must then take.
_TASK_OUTPUTS = {"feature-extraction": "last_hidden_state", "sequence-classification": "logits"}


class ListedModule(NamedTuple):
    kind: str
    folder: Path


@dataclass(frozen=True)
class Modules:
    """A folder without them has the defaults of sentence-transformers."""

    encoder: Path  # the folder of config.json
    after: list[ListedModule]
    encoder_settings: Settings
    settings: Settings

    @classmethod
    def read(cls, folder: Path) -> Modules:
        listed = _listed(folder)
        _check_order([module.kind for module in listed])
        (_, encoder), *after = listed
        names = sorted(encoder.glob("sentence_*_config.json"))
        own = Settings.read(names[0]) if names else Settings({}, "sentence_bert_config.json")
        _check_encoder(own)
        settings = Settings.read(folder / "config_sentence_transformers.json", optional=True)
        settings.choose(
            "model_type", dict.fromkeys(["SentenceTransformer", "CrossEncoder"]), "CrossEncoder"
        )
        if "truncate_dim" in settings.values:
            cure = "remove it, and ask for dimensions in each request"
            raise unsupported(
                f"truncate_dim in the model's {settings.name} is not supported; {cure}"
            )
        return cls(encoder, after, own, settings)

    @property
    def normalize(self) -> bool:
        return bool(self.after) and self.after[-1].kind == "Normalize"

    def embed(self, net: Network, x: str) -> str:
        """From a row for each token to one for each text, short of a final Normalize."""
        if not self.after:
            return net.pool(x, Pooling.MEAN)
        if self.normalize:
            Settings.read(self.after[-1].folder / "config.json", optional=True).allow(**_WIRING)
        for index, (_, folder) in enumerate(self.after[: -1 if self.normalize else None]):
            settings = Settings.read(folder / "config.json")
            x = _dense(net, x, settings, folder, index) if index else _pool(net, x, settings)
        return x


def _listed(folder: Path) -> list[ListedModule]:
    if not (folder / "modules.json").exists():
        return [ListedModule("Transformer", folder)]
    entries, modules = read_json(folder / "modules.json"), []
    if not isinstance(entries, list) or not entries:
        raise malformed("the model's modules.json must be a list of modules")
    for entry in entries:
        settings = Settings(entry, "modules.json")
        name = settings.get("type", str)
        if not name.startswith("sentence_transformers."):
            raise unsupported(f"the model's module {quoted(name)} is remote code, which is not run")
        path = within(folder, settings.get("path", str, ""))
        modules.append(ListedModule(name.rpartition(".")[2], path))
    return modules[:1] + [module for module in modules[1:] if module.kind != "Dropout"]


def _check_order(kinds: list[str]) -> None:
    for index, kind in enumerate(kinds):
        ends = kind == "Normalize" and index == len(kinds) - 1 and index > 1
        if not ends and kind != ("Transformer", "Pooling", "Dense")[min(index, 2)]:
            order = "gemmserve runs Transformer, Pooling, any Dense, and Normalize, in that order"
            raise unsupported(f"the model's module {quoted(kind)} is not supported there; {order}")


def _check_encoder(settings: Settings) -> None:
    output = settings.choose("transformer_task", _TASK_OUTPUTS, "feature-extraction")
    modalities = settings.part("modality_config")
    modalities.allow_only(["text"])
    modalities.part("text").allow(method="forward", method_output_name=output)
    read = ("max_seq_length", "do_lower_case", "transformer_task", "modality_config")
    settings.allow_only([*read, "module_output_name", "unpad_inputs"])


def _pool(net: Network, x: str, settings: Settings) -> str:
    sizes = ("word_embedding_dimension", "embedding_dimension")
    settings.allow_only([*sizes, *_POOLING_FLAGS, "pooling_mode", "include_prompt"])
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if settings.get(flag, bool, False)]
    modes = settings.values.get("pooling_mode") or flagged or "mean"
    without_prompt, parts = not settings.get("include_prompt", bool, True), []
    for mode in modes if isinstance(modes, list) else [modes]:
        if str(mode) not in _POOLINGS:
            raise settings.refusal("pooling_mode", mode, _POOLINGS)
        parts.append(net.pool(x, _POOLINGS[mode], without_prompt))
    return net.add(Concat(axis=1), "pool", *parts) if len(parts) > 1 else parts[0]


def _dense(net: Network, x: str, settings: Settings, folder: Path, index: int) -> str:
    settings.allow(**_WIRING)
    settings.allow_only(["in_features", "out_features", "bias", "activation_function", *_WIRING])
    activation = settings.choose("activation_function", _DENSE_ACTIVATIONS, _ACTIVATION + "Tanh")
    weights = Checkpoint(folder)
    bias = weights["linear.bias"] if settings.get("bias", bool, True) else None
    x = net.product(x, f"dense.{index}", weights["linear.weight"], bias)
    return net.activation(x, activation) if activation else x
