import numpy as np

from tiger_gan.pipeline.data.grid import captioned_grid


def test_no_two_letters_are_drawn_as_the_same_box():
    blank = [np.zeros((64, 64, 3), np.uint8)] * 4
    letters = "éßжλשع猫犬한कก\U000f0000\U000f0001"
    assert len({captioned_grid([letter], blank).tobytes() for letter in letters}) == len(letters)
