"""`python -m tests.weights` fetches the real networks that the tests use, so that they can then run offline."""

from tiger_gan.pipeline.networks.pretrained import load_network

if __name__ == "__main__":
    for name in (
        "ViT-B-32-quickgelu.openai",
        "vit_base_patch16_224.dino",
        "vit_small_patch16_224.dino",
        "vit_small_patch14_dinov2.lvd142m",
        "resnet18.a1_in1k",
    ):
        load_network(name)
