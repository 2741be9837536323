import io
import subprocess
import sys

import numpy as np
import pytest
from PIL import ExifTags, Image
from transformers.image_utils import load_image

from telecine_media.errors import InvalidRequest
from telecine_media.image import image_size, read_image
from tests.support.media import ball


@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.jpg", "RGB"), ("a.jpg", "CMYK"), ("a.png", "RGBA"), ("a.webp", "RGB"), ("a.tiff", "L")],
)
def test_images_are_read_as_transformers_reads_them(tmp_path, name, mode, orientation):
    path, exif = str(tmp_path / name), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    ball("red", x=90).convert(mode).save(path, exif=exif)
    expected = load_image(Image.open(io.BytesIO((tmp_path / name).read_bytes())))
    assert image_size(path) == expected.size
    assert np.array_equal(read_image(path), np.asarray(expected))


@pytest.mark.parametrize("is_last", [False, True])
def test_a_png_is_decoded_for_its_size_only_if_a_tag_may_follow(tmp_path, is_last):
    path, exif, image = tmp_path / "a.png", Image.Exif(), ball("red")
    exif[ExifTags.Base.Orientation] = 6
    image.save(path, exif=exif)
    data = path.read_bytes()
    start, pixels, end = (data.index(kind) - 4 for kind in (b"eXIf", b"IDAT", b"IEND"))
    if is_last:
        path.write_bytes(data[:start] + data[pixels:end] + data[start:pixels] + data[end:])
        assert read_image(str(path)).size == image.size[::-1]
        assert image_size(str(path)) == image.size[::-1]
    else:
        path.write_bytes(data[:start] + data[pixels : pixels + 8].ljust(end - pixels) + data[end:])
        assert image_size(str(path)) == image.size
        with pytest.raises(InvalidRequest, match="damaged"):
            read_image(str(path))


@pytest.mark.parametrize(
    ("name", "dtype"), [("a.png", "<u2"), ("a.tiff", "<u2"), ("a.tiff", ">u2")]
)
def test_16_bit_grey_keeps_its_shades(tmp_path, name, dtype):
    Image.fromarray(np.array([[0x00FF, 0x8000, 0xFFFF]], dtype)).save(tmp_path / name)
    assert np.asarray(read_image(str(tmp_path / name)))[0, :, 0].tolist() == [0, 128, 255]


def test_images_are_read_without_the_frames_extra(tmp_path):
    ball("red").save(tmp_path / "a.png")
    program = (
        "import sys; sys.modules.update(av=None, numpy=None, telecine_server=None);"
        "from telecine_media.image import read_image; print(read_image(sys.argv[1]).size)"
    )
    command = [sys.executable, "-c", program, tmp_path / "a.png"]
    assert subprocess.check_output(command, text=True) == "(320, 240)\n"


@pytest.mark.parametrize(("kept", "cause"), [(0, "not an image"), (1500, "damaged")])
def test_an_image_cut_short(tmp_path, kept, cause):
    path = tmp_path / "a.jpg"
    ball("red").save(path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InvalidRequest, match=cause):
        read_image(str(path))
