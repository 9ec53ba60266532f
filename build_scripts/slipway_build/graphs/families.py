"""Which `transformers` encoders have a graph of our own."""

from typing import Any

from torch import nn

from slipway_build.graphs import deberta, mpnet
from slipway_build.graphs.encoder import Family, PackedEncoder, StockEncoder

_ROBERTA = Family(positions_follow_pad=True)
FAMILIES = {
    "bert": Family(),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
    "distilbert": Family(
        layers="transformer.layer",
        projections=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        attention_out="attention.out_lin",
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        activation="ffn.activation",
        down="ffn.lin2",
        norm="output_layer_norm",
    ),
}


def family_of(config: Any) -> Family | None:
    """The family whose tuned graph computes this configuration, if there is one."""
    if config.model_type == "deberta-v2":
        return deberta.FAMILY if deberta.is_version_3(config) else None
    if config.model_type == "mpnet":  # its positions follow id 1, whatever pads its texts
        return mpnet.FAMILY if config.pad_token_id == 1 else None
    is_absolute = getattr(config, "position_embedding_type", "absolute") == "absolute"
    is_causal = getattr(config, "is_decoder", False) or getattr(config, "is_causal", False)
    return FAMILIES.get(config.model_type) if is_absolute and not is_causal else None


def encoder_of(model: Any) -> nn.Module:
    """Our graph for a bare encoder, or else its own."""
    family = family_of(model.config)
    if family is deberta.FAMILY:
        return deberta.DebertaEncoder(model)
    if family is mpnet.FAMILY:
        return mpnet.MpnetEncoder(model)
    return PackedEncoder(model, family) if family else StockEncoder(model)
