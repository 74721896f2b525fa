"""Photos as people have them give the pixels that they show."""

import io
import struct
import tempfile
import zlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image, ImageOps

from gemmserve import GemmserveError
from gemmserve.engine.images.card import Preprocessing
from gemmserve.engine.images.decoding import read_pixels
from gemmserve.engine.images.requests import as_file, is_one_image
from tests.image_models import encoded, photo

PHOTO = photo()
RGB = np.asarray(PHOTO)
GREY = np.asarray(PHOTO.convert("L"))
AS_IT_IS = Preprocessing(resize=RGB.shape[:2], crop=RGB.shape[:2])


def pixels(source, steps=AS_IT_IS):
    """What a client would send for it must give the same."""
    found = read_pixels(source, steps)
    assert_array_equal(read_pixels(as_file(source, "image"), steps), found)
    return found


def png(width, height, depth, kind, rows, extra=()):
    """Pillow writes no colour of 16 bits, nor a header that lies."""
    head = struct.pack(">IIBBBBB", width, height, depth, kind, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    chunks = [b"IHDR" + head, *extra, b"IDAT" + data, b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def refusal(source):
    with pytest.raises(GemmserveError) as caught:
        read_pixels(source, AS_IT_IS, "images.3")
    assert caught.value.field == "images.3"
    return f"{caught.value.code}: {caught.value}"


def test_every_kind_of_source(tmp_path):
    (path := tmp_path / "größer.bin").write_bytes(data := encoded(PHOTO))
    for source in path, str(path), data, bytearray(data), memoryview(data), PHOTO, RGB:
        assert_array_equal(pixels(source), RGB, strict=True)
    assert_array_equal(pixels(GREY[..., None])[..., 0], GREY)


@pytest.mark.parametrize(
    "make", [io.BytesIO, tempfile.NamedTemporaryFile, tempfile.SpooledTemporaryFile]
)
def test_an_open_file_is_one_image_and_is_read_from_its_start(make):
    with make() as file:
        PHOTO.save(file, "PNG")
        assert is_one_image(file)
        assert_array_equal(pixels(file), RGB)
    assert "closed" in refusal(file)


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        ("RGB", "JPEG", {"quality": 95, "subsampling": 0}),
        ("RGB", "JPEG", {"quality": 95, "subsampling": 0, "progressive": True}),
        ("CMYK", "JPEG", {"quality": 95, "subsampling": 0}),
        ("RGB", "MPO", {"quality": 95, "subsampling": 0, "append_images": [photo(1)]}),
        ("RGB", "WEBP", {"quality": 100}),
        ("RGB", "WEBP", {"lossless": True, "append_images": [photo(1)]}),
        ("RGBA", "PNG", {"append_images": [photo(1).convert("RGBA")]}),
    ],
)
def test_formats_and_the_first_of_several_frames(mode, format, options):
    file = encoded(PHOTO.convert(mode), format, save_all="append_images" in options, **options)
    assert np.abs(pixels(file).astype(int) - RGB).mean() < 4


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_as_its_camera_says(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = encoded(PHOTO, format, exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(file))))
    assert upright.shape[:2] == (PHOTO.size if orientation > 4 else RGB.shape[:2])
    steps = Preprocessing(resize=upright.shape[:2], crop=upright.shape[:2])
    for source in file, Image.open(io.BytesIO(file)):
        assert_array_equal(pixels(source, steps), upright)


def test_damaged_exif_is_passed_over():
    for exif in b"Exif\0\0garbage!", b"Exif\0\0II*\0\xff\xff\0\0":
        assert_array_equal(pixels(encoded(PHOTO, exif=exif)), RGB)


def test_grey_and_palettes():
    assert_array_equal(pixels(encoded(PHOTO.convert("L"))), np.dstack([GREY] * 3))
    for image in PHOTO.quantize(16), PHOTO.convert("1"):
        assert_array_equal(pixels(encoded(image)), np.asarray(image.convert("RGB")))


def test_sixteen_bits_keep_their_brightness():
    height, width = GREY.shape
    wide_grey, wide_rgb = ((one.astype(int) * 256 + 99).astype(">u2") for one in (GREY, RGB))
    assert_array_equal(pixels(png(width, height, 16, 2, wide_rgb)), RGB)
    assert_array_equal(pixels(png(width, height, 16, 0, wide_grey))[..., 1], GREY)
    clear = png(width, height, 16, 0, wide_grey, [b"tRNS" + wide_grey[0, :1].tobytes()])
    assert_array_equal(pixels(clear)[..., 1], np.where(GREY[0, 0] == GREY, 255, GREY))


def test_what_is_transparent_is_white():
    alpha = np.resize(np.uint8([0, 128, 255]), GREY.shape)
    for colours in RGB, GREY[..., None]:
        file = encoded(Image.fromarray(np.dstack([colours, alpha])))
        expected = 255 - (255 - colours) * (alpha[..., None] / 255)
        assert np.abs(pixels(file) - expected).max() <= 1
    palette = PHOTO.quantize(8)
    is_clear = np.asarray(palette)[..., None] == 2
    expected = np.where(is_clear, 255, palette.convert("RGB"))
    assert is_clear.any()
    assert_array_equal(pixels(encoded(palette, transparency=2)), expected)


def test_crops_and_channels():
    def cropped(**fields):
        return pixels(PHOTO, Preprocessing(resize=(47, 61), crop=(44, 56), **fields))

    assert_array_equal(cropped(margin="down"), RGB[1:45, 2:58])
    assert_array_equal(cropped(margin="even", channels="bgr"), RGB[2:46, 2:58, ::-1])
    assert_array_equal(cropped(channels="grey"), GREY[2:46, 2:58, None])


@pytest.mark.parametrize("format", ["JPEG", "progressive", "PNG", "WEBP"])
def test_a_truncated_file_is_refused(format):
    is_progressive = format == "progressive"
    file = encoded(PHOTO, "JPEG" if is_progressive else format, progressive=is_progressive)
    for length in 14, 40, len(file) // 2, len(file) - 30:
        assert refusal(file[:length]).startswith("unreadable: images.3 is truncated")


def test_other_things_are_refused(tmp_path):
    for format in "GIF", "BMP", "TIFF":
        assert "JPEG, PNG or WebP" in refusal(encoded(PHOTO, format))
    assert "empty" in refusal(b"")
    assert "No such file" in refusal(tmp_path / "absent.jpg")
    assert "URL" in refusal("https://example.invalid/cat.jpg")
    assert "uint8" in refusal(RGB / 255) and "floats" in refusal(PHOTO.convert("F"))
    assert "32-bit" in refusal(PHOTO.convert("I"))  # it would be black, if taken for 16 bits
    assert "channels last" in refusal(RGB.transpose(2, 0, 1)) and "uint8" in refusal(RGB[:0])
    assert "must be a path" in refusal(7) and "binary" in refusal(io.StringIO())


def test_limits_are_judged_by_the_header():
    for size in (8193, 8192), (10_000, 10_000), (60_000, 60_000), (1, 101), (50_000, 3):
        assert refusal(png(*size, 8, 0, GREY)).startswith("too_large")
    assert "truncated" in refusal(png(8192, 8192, 8, 0, GREY[:0])[:-20])
    frame = b"fcTL" + struct.pack(">5I2H2B", 0, 1, 1, 0, 0, 1, 1, 1, 0)  # it clears the canvas
    animation = [b"acTL" + struct.pack(">2I", 1, 0), frame]
    assert refusal(png(2**30, 2**30, 8, 6, GREY, animation)).startswith("too_large")


@pytest.mark.parametrize("progressive", [True, False])
def test_the_scans_of_any_jpeg_are_limited_but_not_a_video_after_it(progressive):
    file = encoded(PHOTO, "JPEG", progressive=progressive)
    last_scan = file[file.rindex(b"\xff\xda") : -2]
    assert "scans" in refusal(file[:-2] + last_scan * 500 + file[-2:])
    assert_array_equal(pixels(file + b"ftyp\xff\xda" * 600), pixels(file))


def test_a_thin_image_is_not_resized_to_more_than_the_limit():
    with pytest.raises(GemmserveError, match="resized to 1024x102400") as caught:
        read_pixels(photo(0, (1, 100)), Preprocessing(resize=1024, crop=(1024, 1024)))
    assert caught.value.code == "too_large"
