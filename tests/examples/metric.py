"""A metric of your own. Name it in a config as `eval.metrics: [fid, metric:sharpness]`."""

from tiger_gan.pipeline.config.metrics import Metric


def edge_strength(images):
    """One row for each image of a batch of (batch, 3, size, size) bytes."""
    grey = images.float().mean(1)
    return grey.diff(dim=1).abs().mean((1, 2)) + grey.diff(dim=2).abs().mean((1, 2))


def share_of_the_real(inputs):
    """1 means that the generated images are as sharp as the real ones."""
    return inputs.generated.mean() / inputs.real.mean()


sharpness = Metric(network=edge_strength, formula=share_of_the_real, needs=("real",), lower_is_better=False)
