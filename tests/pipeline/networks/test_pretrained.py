import pytest
import timm
import torch
from timm.layers.activations import QuickGELU

from tiger_gan import TigerError
from tiger_gan.pipeline.config.recipes import load_config
from tiger_gan.pipeline.config.sections import Network
from tiger_gan.pipeline.networks import pretrained
from tiger_gan.pipeline.networks.pretrained import load_frozen, load_network, vision_tower


@pytest.fixture
def small_timm(monkeypatch):
    """timm's own architectures, shrunk, with no download."""

    def create_model(name, real=timm.create_model, **options):
        shrunk = {"depth": 1, "embed_dim": 48, "num_heads": 2} if "_clip_" in name else {}
        return real(name, **options | shrunk | {"pretrained": False})

    monkeypatch.setattr(timm, "create_model", create_model)


def is_quick(network):
    return any(isinstance(module, QuickGELU) for module in network.modules())


def test_timms_clips_get_the_activation_of_their_weights(small_timm):
    configs = {name: timm.get_pretrained_cfg(name) for name in timm.list_pretrained("vit_*_clip_[0-9]*")}
    native = {name for name, config in configs.items() if "natively QuickGELU" in str(config.notes)}
    assert {name for name in configs if pretrained._needs_quick_gelu(name)} == native
    tags = ("openai", "metaclip_400m", "laion2b")
    assert [is_quick(load_network(f"vit_base_patch32_clip_224.{tag}")) for tag in tags] == [True, True, False]


def test_a_resumed_run_keeps_the_activation_that_it_began_with(small_timm):
    config = load_config("tiny", ["--towers.dino.name=vit_base_patch32_clip_224.openai", "--towers.dino.layers=[1]"])
    new = load_frozen(config).identities
    released = {**new, "dino": {key: new["dino"][key] for key in ("name", "sha256")}}
    for recorded, quick in ((new, True), (released, False)):
        frozen = load_frozen(config, recorded=recorded)
        assert (is_quick(frozen.towers["dino"]), frozen.identities["dino"].keys()) == (quick, recorded["dino"].keys())


def test_a_name_that_both_libraries_have_goes_by_its_tag(small_timm):
    with torch.device("meta"):
        assert type(load_network("convnext_tiny.fb_in1k")).__name__ == "ConvNeXt"


def tower(name, size, layers=()):
    return vision_tower(timm.create_model(name, num_classes=0).eval(), Network(name=name, size=size), layers)


def test_a_transformer_with_a_convolutional_stem_gives_its_last_map():
    (found,), _ = tower(name := "vit_tiny_r_s16_p8_224", 224)(torch.zeros(1, 3, 224, 224))
    assert found.shape == (1, 192, 7, 7)
    with pytest.raises(TigerError, match="only its last map"):
        tower(name, 224, [1])


@pytest.mark.parametrize(("name", "size"), [("pit_ti_224", 224), ("crossvit_tiny_240", 240)])
def test_a_network_that_ends_in_no_map_is_refused(name, size):
    with pytest.raises(TigerError, match="gives no map"):
        tower(name, size)
