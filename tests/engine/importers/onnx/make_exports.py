"""Writes exports/: tiny transformers with seeded weights, as each of PyTorch's exporters has them.

Run it with `python -m tests.engine.importers.onnx.make_exports`. It needs torch and transformers.
"""

from pathlib import Path

import onnx
import torch
import transformers
from torch import nn
from torch.nn import functional

FOLDER = Path(__file__).with_name("exports")
EXPORTERS = {"traced": (False, 14), "dynamo": (True, 20), "dynamo23": (True, 23)}


class Bert(nn.Module):
    def __init__(self, attention):
        super().__init__()
        config = transformers.BertConfig(
            vocab_size=30,
            hidden_size=16,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=24,
            max_position_embeddings=24,
            attn_implementation=attention,
        )
        self.bert = transformers.BertModel(config, add_pooling_layer=False)

    def forward(self, x, mask):
        return self.bert(input_ids=x, attention_mask=mask).last_hidden_state


class Stacked(nn.Module):
    """With one product for queries, keys and values, as timm's models have."""

    def __init__(self):
        super().__init__()
        self.norm, self.project = nn.LayerNorm(16), nn.Linear(16, 48)

    def forward(self, x):
        batch, tokens, _ = x.shape
        stack = self.project(self.norm(x)).reshape(batch, tokens, 3, 2, 8).permute(2, 0, 3, 1, 4)
        y = functional.scaled_dot_product_attention(*stack.unbind(0))
        return functional.gelu(y.transpose(1, 2).reshape(batch, tokens, 16), approximate="tanh")


def export(name, model, inputs, exporter):
    torch.manual_seed(0)
    for parameter in model.parameters():
        nn.init.normal_(parameter, 0, 0.4)
    (dynamo, opset), path = EXPORTERS[exporter], FOLDER / f"{name}-{exporter}.onnx"
    axes = dict.fromkeys(inputs, {0: "batch", 1: "tokens"})  # noqa: RUF024
    options = {"dynamic_shapes": axes, "external_data": False} if dynamo else {"dynamic_axes": axes}
    options |= {"input_names": [*inputs], "output_names": ["y"], "opset_version": opset}
    torch.onnx.export(model.eval(), (*inputs.values(),), path, dynamo=dynamo, **options)
    proto = onnx.load(path)
    for part in (proto.graph, *proto.graph.node, *proto.graph.initializer):
        del part.metadata_props[:]  # which hold stack traces
    del proto.graph.value_info[:]
    onnx.save(proto, path)


if __name__ == "__main__":
    ids = torch.arange(14).reshape(2, 7)
    texts = {"x": ids, "mask": (ids < 12).long()}
    export("bert_eager", Bert("eager"), texts, "traced")
    for exporter in EXPORTERS:
        export("bert", Bert("sdpa"), texts, exporter)
    for exporter in ("traced", "dynamo"):
        export("stacked", Stacked(), {"x": torch.zeros(2, 7, 16)}, exporter)
