"""Image files as the inputs of the `inloco` command."""

import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.helpers.commands import save
from tests.helpers.onnx_models import parse
from tests.helpers.photo import PHOTO, PIXELS

GREY = PIXELS[..., 0]
LUMA = PIXELS @ [0.299, 0.587, 0.114]
IN_PLANES = {"photometric": "rgb", "planarconfig": "separate"}


def attempt(inloco, arguments, declared):
    save(parse(f"({declared} x) => ({declared} y) {{ y = Identity(x) }}"))
    PHOTO.save("photo.png")
    return inloco(f"run model.onnx --output out.npz --input x={arguments}")


def fed(inloco, arguments, declared="uint8[H,W,3]"):
    """What the model was given, and what the command says that it did."""
    status, output, errors = attempt(inloco, arguments, declared)
    assert (status, errors) == (0, "")
    with np.load("out.npz") as saved:
        return saved["y"], output.splitlines()[0]


@pytest.mark.parametrize(
    ("declared", "flags", "expected"),
    [
        ("uint8[1,6,8,3]", "", PIXELS[None]),
        ("int32[N,3,H,W]", "", PIXELS.transpose(2, 0, 1)[None]),
        ("uint8[3,6,8]", "--bgr", PIXELS.transpose(2, 0, 1)[::-1]),
        ("uint8[2,6,8,3]", "", np.stack([PIXELS] * 2)),
        ("uint8[6,8,4]", "", np.dstack([PIXELS, np.full_like(GREY, 255)])),
        ("uint8[1,1,6,8]", "", LUMA[None, None]),
        ("uint8[N,6,8]", "", LUMA[None]),
        ("uint8[6,8]", "", LUMA),
        ("uint8[N,C,W,H]", "--layout ncwh", PIXELS.T[None]),
        ("float[1,6,8,3]", "", PIXELS[None] / 255),
        ("float[6,8,3]", "--std 1/255", PIXELS),
        ("double[6,8,3]", "--mean 127.5/255 --std 0.5", PIXELS / 127.5 - 1),
        (
            "float[6,8,3]",
            "--mean .4,.5,.6 --std [.1,.2,.3]",
            (PIXELS / 255 - [0.4, 0.5, 0.6]) / [0.1, 0.2, 0.3],
        ),
    ],
)
def test_layouts_types_and_scales(inloco, declared, flags, expected):
    array, _ = fed(inloco, f"photo.png {flags}", declared)
    assert array.shape == expected.shape
    np.testing.assert_allclose(array, expected, 1e-6, 0.51 if array.dtype.kind in "iu" else 1e-6)


@pytest.mark.parametrize(
    ("declared", "flags", "size", "word"),
    [
        ("uint8[12,16,3]", "", (16, 12), "resized"),
        ("uint8[5,20,3]", "", (20, 5), "stretched"),
        ("uint8[12,W,3]", "", (16, 12), "resized"),
        ("uint8[H,W,3]", "--shape 32x32x3", (32, 32), "stretched"),
    ],
)
def test_resizing(inloco, declared, flags, size, word):
    array, story = fed(inloco, f"photo.png {flags}", declared)
    np.testing.assert_array_equal(array, PHOTO.resize(size, Image.Resampling.BILINEAR))
    assert f"{word} to {size[0]} wide and {size[1]} high" in story


@pytest.mark.parametrize("suffix", ["png", "tiff", "webp"])
@pytest.mark.parametrize("tag", range(1, 9))
def test_the_orientation_tag_is_honoured(inloco, tag, suffix):
    stored = [PIXELS, PIXELS[:, ::-1], PIXELS[::-1, ::-1], PIXELS[::-1]][(tag - 1) % 4]
    exif = Image.Exif()
    exif[0x0112] = tag
    Image.fromarray(stored.swapaxes(0, 1) if tag > 4 else stored).save(
        f"a.{suffix}", exif=exif, lossless=True
    )
    array, story = fed(inloco, f"a.{suffix}")
    np.testing.assert_array_equal(array, PIXELS)
    assert ("orientation tag" in story) == (tag > 1)


def palette():
    image = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(6, 8))
    image.putpalette(PIXELS.tobytes())
    return image


def cmyk():
    return Image.frombytes("CMYK", PHOTO.size, np.dstack([255 - PIXELS, GREY * 0]).tobytes())


DEEP = Image.fromarray(GREY.astype(np.uint16) * 257)
ALPHA = GREY[..., None] / 255
HOLED = np.concatenate([[[255] * 3], PIXELS.reshape(-1, 3)[1:]]).reshape(PIXELS.shape)


@pytest.mark.parametrize(
    ("name", "image", "options", "expected", "said"),
    [
        ("a.png", Image.fromarray(GREY), {}, GREY[..., None], "grey to RGB"),
        ("a.png", Image.fromarray(GREY > 99), {}, (GREY[..., None] > 99) * 255, "black and white to RGB"),
        ("a.gif", palette(), {}, PIXELS, "palette to RGB"),
        ("a.png", palette(), {"transparency": 0}, HOLED, "laid over white"),
        ("a.png", PHOTO, {"transparency": tuple(PIXELS[0, 0].tolist())}, HOLED, "laid over white"),
        (
            "a.png",
            Image.fromarray(np.dstack([PIXELS, GREY])),
            {},
            255 + (PIXELS - 255.0) * ALPHA,
            "over white",
        ),
        ("a.png", Image.fromarray(np.dstack([GREY * 0, GREY])), {}, 255 - 255 * ALPHA, "over white"),
        ("a.tiff", cmyk(), {}, PIXELS, "CMYK to RGB"),
        ("a.jpg", cmyk(), {"quality": 100}, PIXELS, "CMYK to RGB"),
        ("a.png", DEEP, {}, GREY[..., None], "16 bits"),
        ("a.tiff", DEEP, {}, GREY[..., None], "16 bits"),
        ("a.ppm", DEEP.convert("I"), {}, GREY[..., None], "16 bits"),
        ("a.tiff", Image.fromarray(GREY / np.float32(255)), {}, GREY[..., None], "grey to RGB"),
        ("a.tiff", PHOTO, {"save_all": True, "append_images": [PHOTO.rotate(180)]}, PIXELS, "first frame"),
        ("a.jpg", PHOTO, {"format": "BMP"}, PIXELS, "BMP 8 wide and 6 high"),
    ],
)
def test_kinds_of_image(inloco, name, image, options, expected, said):
    image.save(name, **options)
    array, story = fed(inloco, name)
    np.testing.assert_allclose(array, np.broadcast_to(expected, PIXELS.shape), atol=1)
    assert said in story


def test_a_float_input_gets_all_16_bits(inloco):
    values = np.arange(1000, 1048, dtype=np.uint16).reshape(6, 8)
    Image.fromarray(values).save("a.png")
    np.testing.assert_allclose(fed(inloco, "a.png", "float[6,8]")[0], values / 65535, 1e-6)


DEEP_COLOUR = np.random.default_rng(1).integers(65536, size=(6, 8, 4), dtype=np.uint16)


def write_deep_png(values, **chunks):
    """Pillow cannot."""
    height, width, channels = values.shape
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBB3x", width, height, 16, {3: 2, 4: 6}[channels])
    data = b"\x89PNG\r\n\x1a\n"
    for name, body in {"IHDR": header, **chunks, "IDAT": zlib.compress(rows), "IEND": b""}.items():
        named = name.encode() + body
        data += struct.pack(">I", len(body)) + named + struct.pack(">I", zlib.crc32(named))
    Path("a.png").write_bytes(data)


@pytest.mark.parametrize("channels", [3, 4])
@pytest.mark.parametrize(
    "tiff", [None, {"rowsperstrip": 2}, {"byteorder": ">"}, {"compression": "zlib", "predictor": True}]
)
def test_colour_keeps_its_16_bits(inloco, channels, tiff):
    values = DEEP_COLOUR[..., :channels]
    write_deep_png(values)
    tifffile.imwrite("a.tiff", values, **tiff or {})
    array, _ = fed(inloco, "a.tiff" if tiff else "a.png", f"float[6,8,{channels}]")
    np.testing.assert_allclose(array, values / 65535, 1e-6)


def test_16_bit_colour_is_turned_converted_and_resized(inloco):
    colour, alpha = np.split(DEEP_COLOUR / 65535, [3], 2)
    write_deep_png(DEEP_COLOUR)
    grey = (colour * alpha + 1 - alpha) @ [0.299, 0.587, 0.114]
    np.testing.assert_allclose(fed(inloco, "a.png", "float[6,8]")[0], grey, 1e-6)
    write_deep_png(DEEP_COLOUR[..., :3], tRNS=DEEP_COLOUR[0, 0, :3].astype(">u2").tobytes())
    assert fed(inloco, "a.png", "float[6,8,4]")[0][..., 3].ravel().tolist() == [0] + [1] * 47
    tifffile.imwrite("a.tiff", DEEP_COLOUR[..., :3], extratags=[(274, "H", 1, 6)])
    np.testing.assert_allclose(fed(inloco, "a.tiff", "float[8,6,3]")[0], np.rot90(colour, -1), 1e-6)
    write_deep_png(np.broadcast_to([1, 20, 300], (6, 8, 3)))
    array, _ = fed(inloco, "a.png", "float[5,2,4]")
    np.testing.assert_allclose(array * 65535, np.broadcast_to([1, 20, 300, 65535], (5, 2, 4)), 1e-6)
    write_deep_png(np.array([[[1, 20, 300, 65535], [9000, 9000, 9000, 0]]]))
    np.testing.assert_allclose(
        fed(inloco, "a.png --layout HWC", "float[1,1,4]")[0] * 65535, [[[1, 20, 300, 32767.5]]], 1e-6
    )


@pytest.mark.parametrize(("dtype", "white"), [("uint8", 255), ("uint16", 65535), ("float32", 1)])
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_a_tiff_whose_0_is_white(inloco, dtype, white, compression):
    stored = (GREY * (white / 255)).astype(dtype)
    tifffile.imwrite("a.tiff", stored, photometric="miniswhite", compression=compression)
    np.testing.assert_allclose(fed(inloco, "a.tiff", "float[6,8]")[0], 1 - stored / white, atol=1e-6)


def test_a_tiff_of_12_bits(inloco):
    values = np.linspace(0, 4095, 48).astype(">u2").reshape(6, 8)
    bits = np.unpackbits(values[..., None].view(np.uint8), -1)[..., 4:]
    tifffile.imwrite("a.tiff", np.packbits(bits.reshape(6, -1), -1), metadata=None)
    with tifffile.TiffFile("a.tiff", mode="r+") as file:
        file.pages[0].tags["BitsPerSample"].overwrite(12)
        file.pages[0].tags["ImageWidth"].overwrite(8)
    array, story = fed(inloco, "a.tiff", "float[6,8]")
    np.testing.assert_allclose(array, values / 4095, 1e-6)
    assert "12 bits a pixel" in story


@pytest.mark.parametrize(("planes", "compression"), [(PIXELS, None), (PIXELS * np.uint16(257), "zlib")])
def test_a_tiff_in_planes(inloco, planes, compression):
    tifffile.imwrite("a.tiff", planes.transpose(2, 0, 1), compression=compression, **IN_PLANES)
    np.testing.assert_array_equal(fed(inloco, "a.tiff")[0], PIXELS)


@pytest.mark.parametrize("command", ["bench", "profile"])
def test_the_timing_commands_take_images(inloco, command):
    fed(inloco, "photo.png", "float[N,3,H,W]")
    arguments = f"{command} model.onnx --input photo.png --mean 0.5 --runs 1"
    assert "less 0.5, over 1" in inloco(arguments)[1]
    (described,) = json.loads(inloco(f"{arguments} --json")[1])["inputs"]
    assert described["shape"] == [1, 3, 6, 8] and described["image"][0] == "PNG 8 wide and 6 high"


FITS_HEADER = {"SIMPLE": "T", "BITPIX": 16, "NAXIS": 2, "NAXIS1": 8, "NAXIS2": 6}


def write_bad_images():
    for suffix in ("jpg", "png"):
        PHOTO.resize((80, 60)).save(path := Path(f"cut.{suffix}"))
        path.write_bytes(path.read_bytes()[:-400])
    png = Path("cut.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 60000, 60000) + png[24:29]
    Path("huge.png").write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    Path("empty.jpg").touch()
    Path("folder.jpg").mkdir()
    PHOTO.save("program.eps")
    Image.fromarray(GREY.astype(np.float32)).save("float.tiff")
    tifffile.imwrite("signed.tiff", GREY.view(np.int8))
    tifffile.imwrite("planes.tiff", PIXELS.transpose(2, 0, 1) * np.uint16(257), **IN_PLANES)
    cards = [f"{name:8}= {value:>20}" for name, value in FITS_HEADER.items()]
    header = "".join(each.ljust(80) for each in [*cards, "END"]).ljust(2880)
    Path("signed.fits").write_bytes(header.encode() + GREY.astype(">i2").tobytes().ljust(2880, b"\0"))


@pytest.mark.parametrize(
    ("arguments", "declared", "message"),
    [
        ("cut.jpg", "float[6,8,3]", "cannot read image cut.jpg: image file is truncated"),
        ("cut.png", "float[6,8,3]", "cannot read image cut.png"),
        ("huge.png", "float[6,8,3]", "(3600000000 pixels) exceeds limit"),
        ("empty.jpg", "float[6,8,3]", "nor an image"),
        ("program.eps", "float[6,8,3]", "nor an image"),
        ("folder.jpg", "float[6,8,3]", "cannot read folder.jpg"),
        ("float.tiff", "float[6,8,3]", "which value is white"),
        ("signed.tiff", "float[6,8,3]", "holds signed integers"),
        ("signed.fits", "float[6,8,3]", "holds signed integers"),
        ("planes.tiff", "float[6,8,3]", "stored in planes"),
        ("photo.png", "float[1,3,8,3]", "give --layout NCHW or --layout NHWC"),
        ("photo.png", "float[N,C,H,W]", "name its axes"),
        ("photo.png", "int64[batch,length]", "not plainly that of an image"),
        ("photo.png", "float[1,3,500000,500000]", "too large"),
        ("photo.png", "float[1,3,0,8]", "is empty"),
        ("photo.png", "int8[6,8,3]", "cannot hold pixels"),
        ("photo.png --layout NCHW", "float[1,6,8,3]", "means 6 channels"),
        ("photo.png --layout NCHW", "float[6,8,3]", "has 4 axes"),
        ("photo.png --layout RGB", "float[6,8,3]", "as in NCHW"),
        ("photo.png --shape 9x9x3", "float[6,8,3]", "--shape cannot make it"),
        ("photo.png --mean 0.5", "uint8[6,8,3]", "takes pixels as they are"),
        ("photo.png --mean 127.5", "float[6,8,3]", "write 127.5/255"),
        ("photo.png --mean 0,5", "float[6,8,3]", "not 2"),
        ("photo.png --mean nan", "float[6,8,3]", "cannot be nan"),
        ("photo.png --mean half", "float[6,8,3]", "is written like"),
        ("photo.png --std 0", "float[6,8,3]", "above 0"),
        ("photo.png --std 1e-9", "float16[6,8,3]", "beyond the range of float16"),
        ("x.npy --mean 0.5", "float[2,3]", "no --input is one"),
    ],
)
def test_a_fault_gives_one_line(inloco, arguments, declared, message):
    write_bad_images()
    status, output, errors = attempt(inloco, arguments, declared)
    assert (status, output, errors.count("\n")) == (1, "", 1) and message in errors
    assert not Path("out.npz").exists()
