"""Loss terms of your own. Each gives one value for each image."""


def total_variation(generated):
    """For the generator: the mean difference between neighbouring pixels."""
    images = generated.images
    return images.diff(dim=2).abs().mean((1, 2, 3)) + images.diff(dim=3).abs().mean((1, 2, 3))


def drift(scores):
    """For the discriminator: keeps each head's scores of real images near zero."""
    return scores.real.square()
