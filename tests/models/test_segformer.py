import pytest
import torch

import models

transformers = pytest.importorskip("transformers")

TINY = {"depths": [1, 1, 1, 1], "hidden_sizes": [8, 8, 10, 16], "decoder_hidden_size": 8}


def test_fourteen_bands_give_full_size_logits_and_the_encoder_freezes():
    model = models.Segformer(classes=3, in_channels=14, config=TINY)
    assert model(torch.randn(2, 14, 64, 96)).shape == (2, 3, 64, 96)
    models.set_encoder_trainable(model.network, False)
    assert {p for p in model.parameters() if p.requires_grad} == set(model.network.decode_head.parameters())
    assert set(models.encoder_parameters(model)) == {p for p in model.parameters() if not p.requires_grad}


@pytest.mark.parametrize("source", ["SegformerForSemanticSegmentation", "SegformerForImageClassification"])
def test_pretrained_weights_adapt_to_bands_and_classes(tmp_path, source):
    original = getattr(transformers, source)(transformers.SegformerConfig(num_labels=5, **TINY)).eval()
    original.save_pretrained(tmp_path)
    model = models.Segformer(classes=2, in_channels=6, pretrained=str(tmp_path), config=TINY).eval()
    image = torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(model.network.segformer(image.repeat(1, 2, 1, 1))[0], original.segformer(image)[0])
    models.Segformer(classes=2, in_channels=6, config=TINY).load_state_dict(model.state_dict())
    with pytest.raises(ValueError, match="set `size` to match"):
        models.Segformer(classes=2, pretrained=str(tmp_path), config=TINY | {"depths": [2, 1, 1, 1]})


@pytest.mark.parametrize(("options", "message"), [({"size": "b9"}, "'b9'"), ({"config": {"depth": 1}}, "'depth'")])
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        models.Segformer(2, **options)
