"""Images, against the same pixels worked out with NumPy."""

import json
import struct
import zlib

import numpy as np
import pytest
from feeds import F, refused, same, samples, spec
from PIL import Image

from calib.io.readers import limits

RGB = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
GREY = RGB[..., 0]
DEEP = GREY.astype(np.uint16) << 8 | np.arange(48, dtype=np.uint16).reshape(6, 8)
FIRST_CLEAR = np.r_[0, [255] * 47]
OPEN = [spec("x", F, "N", 3, "H", "W")]
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


@pytest.fixture
def photo(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


def pixels(data, specs=OPEN, **options):
    """The only sample, as height x width x channels."""
    (feed,) = samples(data, specs, **options or {"scale": 1})
    return feed["x"][0].transpose(1, 2, 0)


def resized(height, width, method=Image.Resampling.BILINEAR):
    return np.asarray(Image.fromarray(RGB).resize((width, height), method))


@pytest.mark.parametrize("listed", [False, True])
def test_gives_the_samples_of_npy(listed, tmp_path):
    stack = np.random.default_rng(1).integers(256, size=(11, 6, 8, 3), dtype=np.uint8)
    root = tmp_path / "été 1"
    names = [f"class {row // 4}/license-{row}.{('PNG', 'bmp', 'tiff')[row % 3]}" for row in range(11)]
    for name, array in zip(names, stack, strict=True):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(array).save(root / name)
    (root / "._0.png").write_text("no image")
    (root / "val.txt").write_text("".join(f"{name} 7\n" for name in names))
    np.save(tmp_path / "x.npy", ((stack / 255 - MEAN) / STD).transpose(0, 3, 1, 2))
    found = samples(root / "val.txt" if listed else root, OPEN, scale="1/255", mean=MEAN, std=STD, batch_size=4)
    for feed, wanted in zip(found, samples(tmp_path / "x.npy", OPEN, batch_size=4), strict=True):
        np.testing.assert_allclose(feed["x"], wanted["x"], atol=1e-6, strict=True)


def on_white(colours, alpha):
    share = alpha.reshape(6, 8, 1) / 255
    return np.rint(colours * share + 255 * (1 - share))


def _palette():
    image = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(6, 8))
    image.putpalette(RGB.tobytes())
    return image


@pytest.mark.parametrize(
    ("name", "image", "options", "expected"),
    [
        ("grey.png", Image.fromarray(GREY), {}, GREY[..., None]),
        ("bits.png", Image.fromarray(GREY > 99), {}, 255 * (GREY[..., None] > 99)),
        ("palette.png", _palette(), {}, RGB),
        ("clear.png", _palette(), {"transparency": bytes([0, 128])}, on_white(RGB, np.r_[0, 128, [255] * 46])),
        ("keyed.png", Image.fromarray(RGB), {"transparency": (*RGB[0, 0].tolist(),)}, on_white(RGB, FIRST_CLEAR)),
        ("palette.gif", _palette(), {}, RGB),
        ("alpha.png", Image.fromarray(np.dstack([RGB, GREY])), {}, on_white(RGB, GREY)),
        ("grey alpha.png", Image.fromarray(RGB[..., :2].copy()), {}, on_white(GREY[..., None], RGB[..., 1])),
        ("16.png", Image.fromarray(GREY.astype(np.uint16) * 257), {}, GREY[..., None]),
        ("16.pgm", Image.fromarray(GREY.astype(np.uint16) * 257), {}, GREY[..., None]),
        ("16.tif", Image.fromarray((GREY.astype(np.uint16) << 8 | 128).astype(">u2")), {}, GREY[..., None]),
        ("shifted.png", Image.fromarray(GREY.astype(np.uint16) << 8), {}, GREY[..., None]),
        ("keyed 16.png", Image.fromarray(DEEP), {"transparency": DEEP.item(0)}, on_white(GREY[..., None], FIRST_CLEAR)),
        ("cmyk.tif", Image.fromarray(RGB).convert("CMYK"), {}, RGB),
    ],
)
@pytest.mark.filterwarnings("error")
def test_kinds_of_file(name, image, options, expected, tmp_path):
    image.save(tmp_path / name, **options)
    np.testing.assert_array_equal(pixels(tmp_path), np.broadcast_to(expected, RGB.shape))


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_16_bit_grey_that_leaves_its_top_bits_unused(suffix, tmp_path):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(GREY.astype(np.uint16)).save(path)
    refused(path, OPEN, path.name, "--bit-depth 8", scale=1)
    np.testing.assert_array_equal(pixels(path, scale=1, bit_depth=8)[..., 0], GREY)
    assert not pixels(path, scale=1, bit_depth=16).any()
    Image.fromarray(GREY.astype(np.uint16) * 16 + 15).save(path)
    np.testing.assert_array_equal(pixels(path, scale=1, bit_depth=12)[..., 0], GREY)
    refused(path, OPEN, "too large for --bit-depth 10", scale=1, bit_depth=10)


@pytest.mark.parametrize("suffix", ["png", "ppm"])
def test_16_bit_colour_that_leaves_its_top_bits_unused(suffix, tmp_path):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    def write(values):
        lines = [line.astype(">u2").tobytes() for line in values]
        head = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + struct.pack(">IIBBBBB", 8, 6, 16, 2, 0, 0, 0))
        png = head + chunk(b"IDAT" + zlib.compress(b"".join(b"\0" + line for line in lines))) + chunk(b"IEND")
        (tmp_path / f"a.{suffix}").write_bytes(png if suffix == "png" else b"P6 8 6 65535\n" + b"".join(lines))

    write(RGB)
    refused(tmp_path, OPEN, f"a.{suffix}", "16-bit colour", scale=1)
    write(RGB.astype(np.uint16) * 257)
    np.testing.assert_array_equal(pixels(tmp_path), RGB)


def test_four_channels_keep_alpha(tmp_path):
    Image.fromarray(np.dstack([RGB, GREY])).save(tmp_path / "a.png")
    np.testing.assert_array_equal(pixels(tmp_path, [spec("x", F, "N", 4, "H", "W")]), np.dstack([RGB, GREY]))


@pytest.mark.parametrize(("name", "dtype"), [("a.tif", np.int32), ("a.tif", F), ("a.ppm", F)])
def test_an_unknown_full_scale_is_refused(name, dtype, tmp_path):
    Image.fromarray(GREY.astype(dtype)).save(tmp_path / name)
    refused(tmp_path, OPEN, name, "full scale", scale=1)


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
@pytest.mark.parametrize(("tag", "stored"), [(2, RGB[:, ::-1]), (3, np.rot90(RGB, 2)), (6, np.rot90(RGB))])
def test_exif_rotation(suffix, tag, stored, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = tag
    Image.fromarray(stored).save(tmp_path / f"a.{suffix}", exif=exif, lossless=True)
    np.testing.assert_array_equal(pixels(tmp_path), RGB)


@pytest.mark.parametrize(
    ("sides", "options", "expected"),
    [
        ((5, 7), {}, resized(5, 7)),
        ((3, "W"), {}, resized(3, 4)),
        (("H", "W"), {"resize": "4x9", "interpolation": "bicubic"}, resized(4, 9, Image.Resampling.BICUBIC)),
        (("H", "W"), {"resize": 5}, resized(5, 6)),
        (("H", "W"), {"resize": "long:4"}, resized(3, 4)),
        (("H", "W"), {"resize": 9, "multiple_of": 4}, resized(8, 12)),
        ((4, 4), {"crop": 4}, RGB[1:5, 2:6]),
        ((8, 8), {"resize": 9, "crop": 8}, resized(9, 12)[:8, 2:10]),
        ((9, 9), {"crop": 9}, np.pad(RGB, [(2, 1), (1, 0), (0, 0)])),
        ((4, 4), {"letterbox": True}, np.pad(resized(3, 4), [(0, 1), (0, 0), (0, 0)], constant_values=114)),
        (
            ("H", "W"),
            {"letterbox": True, "resize": 16, "multiple_of": 2},
            resized(12, 16),
        ),
        (("H", "W"), {"bgr": True, "mean": "1,2,3"}, RGB[..., ::-1] - np.array([1, 2, 3])),
    ],
)
def test_geometry(sides, options, expected, photo):
    np.testing.assert_array_equal(pixels(photo, [spec("x", F, 1, 3, *sides)], scale=1, **options), expected)


def test_the_input_decides_layout_channels_and_type(photo):
    first, grey = RGB.transpose(2, 0, 1), np.asarray(Image.fromarray(RGB).convert("L"))
    for shape, expected in [
        (("N", 6, 8, 3), RGB[None]),
        (("N", "C", 6, 8), first[None]),
        ((3, 6, 8), first),
        ((6, 8, 3), RGB),
        ((1, 1, 3, 6, 8), first[None, None]),
        ((1, 1, 6, 8), grey[None, None]),
        (("N", 6, 8), grey[None]),
        ((2, 3, 6, 8), np.stack([first, first])),
    ]:
        same(samples(photo, [spec("x", np.uint8, *shape)]), [{"x": expected}])
    unknown = [spec("x", np.uint8, "a", "b", "c", "d")]
    refused(photo, unknown, "--layout")
    same(samples(photo, unknown, layout="nhwc"), [{"x": RGB[None]}])
    refused(photo, [spec("x", F, "N", 48)], "no image")


def test_normalization_is_never_guessed(photo):
    refused(photo, OPEN, "'x'", "--preprocessor", "0.485,0.456,0.406", "--scale 1 ")
    refused(photo, OPEN, "--scale 1/255", mean=MEAN, std=STD)
    refused(photo, OPEN, "--scale 1/255", scale=255)


def test_bad_images(photo, monkeypatch):
    refused(photo, [spec("x", F, 1, 3, 4, 4)], "photo.png", "4x5", "--crop 4x4", resize=4, scale=1)
    refused(photo, OPEN, "photo.png", "limit", resize=99_999, scale=1)
    Image.fromarray(GREY.astype(F)).save(photo.with_name("depth.tif"))
    refused(photo.with_name("depth.tif"), OPEN, "depth.tif", "float32", scale=1)
    with monkeypatch.context() as patch:
        patch.setattr(limits, "PIXELS", 40)
        refused(photo, OPEN, "photo.png", "48 pixels", scale=1)
    for content in (photo.read_bytes()[:90], b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n"):
        photo.write_bytes(content)
        refused(photo, OPEN, "photo.png", "cut off or damaged", scale=1)


BICUBIC = Image.Resampling.BICUBIC
NORMAL = {"image_mean": MEAN, "image_std": STD}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"size": 5.0, "resample": 0}, resized(5, 5, Image.Resampling.NEAREST)),
        ({"feature_extractor_type": "ConvNextFeatureExtractor", "size": 8}, resized(9, 12, BICUBIC)[:8, 2:10]),
        ({"image_processor_type": "CLIPImageProcessor", "size": 3, "crop_size": 3}, resized(3, 4, BICUBIC)[:, :3]),
        ({"image_processor_type": "BlipImageProcessor", "size": {"height": 2, "width": 3}}, resized(2, 3, BICUBIC)),
        ({"size": {"shortest_edge": 30, "longest_edge": 16}}, resized(12, 16)),
        ({"do_resize": False}, RGB),
    ],
)
def test_preprocessor_config(config, expected, photo):
    photo.with_name("preprocessor_config.json").write_text(json.dumps(config | NORMAL), "utf-8-sig")
    np.testing.assert_allclose(pixels(photo, preprocessor=photo.parent), (expected / 255 - MEAN) / STD, atol=1e-6)
    flagged = pixels(photo, preprocessor=photo.parent, resize="6x8", mean=0, std=1)
    np.testing.assert_allclose(flagged, RGB / 255, atol=1e-6)


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"size": 4}, "never guessed"),
        ({"size": 4, "do_pad": True, **NORMAL}, "do_pad"),
        ({"size": 4, "image_processor_type": "New", **NORMAL}, "--resize"),
        ({"size": {"height": 4, "width": 4}, "image_processor_type": "PerceiverImageProcessor", **NORMAL}, "Perceiver"),
        ({"pretrained_cfg": {"input_size": [3, 4, 4], "mean": MEAN, "std": STD, "crop_mode": "border"}}, "border"),
        ({"size": "big", **NORMAL}, "'big'"),
        ({"size": 4, "image_mean": MEAN, "image_std": 0}, "std of 0"),
        ({"image_processor_type": "ConvNextImageProcessor", "size": 4, "crop_pct": np.inf, **NORMAL}, "crop_pct"),
        ([], "list"),
    ],
)
def test_a_config_that_cannot_be_followed(config, said, photo):
    photo.with_name("config.json").write_text(json.dumps(config))
    refused(photo, OPEN, "config.json", said, preprocessor=photo.with_name("config.json"))


TIMM = {"input_size": [3, 3, 3], "crop_pct": 0.5, "interpolation": "bicubic", "mean": MEAN, "std": STD}


@pytest.mark.parametrize(
    ("name", "config", "expected"),
    [
        ("processor_config.json", {"image_processor": {"size": 5, **NORMAL}, "patch_size": 14}, resized(5, 5)),
        # torchvision rounds offsets of 1.5 and 2.5 both to 2.
        ("config.json", {"pretrained_cfg": TIMM}, RGB[2:5, 2:5]),
        ("config.json", {"pretrained_cfg": TIMM | {"crop_mode": "squash"}}, resized(6, 6, BICUBIC)[2:5, 2:5]),
    ],
)
def test_nested_and_timm_settings(name, config, expected, photo):
    photo.with_name(name).write_text(json.dumps(config))
    for given in (photo.parent, photo.with_name(name)):
        np.testing.assert_allclose(pixels(photo, preprocessor=given), (expected / 255 - MEAN) / STD, atol=1e-6)
