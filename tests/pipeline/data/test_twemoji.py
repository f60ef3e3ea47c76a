from tiger_gan.pipeline.data import twemoji
from tiger_gan.pipeline.data.sources import open_source


def test_captions_start_with_the_colour_and_the_held_out_ones_are_unseen(tmp_path):
    twemoji.write_folder(str(tmp_path))
    train, test = ([row.captions[0] for row in open_source(str(tmp_path), split).rows()] for split in ("train", "test"))
    assert (len(train), len(test)) == (1756, 156)
    assert not set(train) & set(test)
    for colour in ("red", "orange", "yellow", "green", "blue", "purple", "brown", "black", "white"):
        assert f"{colour} {colour} circle" in train + test
