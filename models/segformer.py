"""SegFormer from `transformers`, for any number of bands."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from .weights import load_matching_weights

_WIDE = [64, 128, 320, 512]
SIZES = {  # The depths and widths of the encoder's stages, and the decoder's width.
    "b0": ([2, 2, 2, 2], [32, 64, 160, 256], 256),
    "b1": ([2, 2, 2, 2], _WIDE, 256),
    "b2": ([3, 4, 6, 3], _WIDE, 768),
    "b3": ([3, 4, 18, 3], _WIDE, 768),
    "b4": ([3, 8, 27, 3], _WIDE, 768),
    "b5": ([3, 6, 40, 3], _WIDE, 768),
}


class Segformer(nn.Module):
    """Returns logits of the input's size. `config` overrides fields of `SegformerConfig`, such as `depths`.

    `pretrained` is a model's name on the Hugging Face hub, or a folder. Its architecture must be that of `size` and
    `config`, which therefore suffice to build the network again with no download.
    """

    def __init__(
        self,
        classes: int,
        in_channels: int = 3,
        size: str = "b0",
        pretrained: str | None = None,
        config: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        try:
            from transformers import SegformerConfig, SegformerForSemanticSegmentation
        except ImportError as error:
            raise ValueError("models.Segformer needs transformers: pip install transformers") from error
        if size not in SIZES:
            raise ValueError(f"Segformer has no size '{size}'. It takes {', '.join(SIZES)}.")
        if unknown := [key for key in config or {} if not hasattr(SegformerConfig(), key)]:
            raise ValueError(f"SegformerConfig has no field '{unknown[0]}'")
        fields = dict(zip(("depths", "hidden_sizes", "decoder_hidden_size"), SIZES[size], strict=True))
        fields |= {**(config or {}), "num_channels": in_channels, "num_labels": classes}
        self.network = SegformerForSemanticSegmentation(SegformerConfig(**fields))
        if pretrained:
            self._start_from(SegformerForSemanticSegmentation.from_pretrained(pretrained), pretrained)

    def _start_from(self, source: Any, name: str) -> None:
        ours, theirs = self.network.config, source.config
        for field in ("depths", "hidden_sizes", "num_attention_heads", "sr_ratios"):
            if list(getattr(ours, field)) != list(getattr(theirs, field)):
                raise ValueError(
                    f"{name} has {field} {getattr(theirs, field)}, not {getattr(ours, field)}: set `size` to match it"
                )
        weights = source.state_dict()
        if ours.num_channels != theirs.num_channels:
            stem = next(key for key, layer in source.named_modules() if isinstance(layer, nn.Conv2d)) + ".weight"
            # Repeat the filters over the bands, scaled so that a grey image gives about the same response.
            bands = [band % theirs.num_channels for band in range(ours.num_channels)]
            weights[stem] = weights[stem][:, bands] * (theirs.num_channels / ours.num_channels)
        load_matching_weights(self.network, weights)

    def forward(self, image: Tensor) -> Tensor:
        logits = self.network(pixel_values=image).logits
        return F.interpolate(logits, image.shape[-2:], mode="bilinear", align_corners=False)
