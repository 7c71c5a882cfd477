"""The sizes that an image is resized and then framed to. Sizes are (height, width)."""

from calib.core.errors import CalibError
from calib.io.readers.options import DataOptions, Resize

Size = tuple[int, int]
Sides = tuple[int | None, int | None]
"""The sizes that the model fixes."""


def sizes(image: Size, model: Sides, options: DataOptions) -> tuple[Size, Size]:
    """The size to resize to, and that of the frame around its centre, which crops or pads it."""
    step = options.multiple_of or 1
    if options.letterbox:
        box = _box(model, options.resize)
        ratio = min(box[0] / image[0], box[1] / image[1])
        resized = _scaled(image, ratio)
        # With a multiple and an open shape, the padding is the least that reaches it.
        least = resized if options.multiple_of and None in model else box
        return resized, (-(-least[0] // step) * step, -(-least[1] // step) * step)
    resized = _resized(image, options.resize) if options.resize else image if options.crop else _fitted(image, model)
    resized = max(round(resized[0] / step), 1) * step, max(round(resized[1] / step), 1) * step
    return resized, options.crop or resized


def _box(model: Sides, resize: Resize | None) -> Size:
    if resize:
        side = resize.longest or resize.shortest or 0
        return resize.exact or (side, side)
    if model[0] and model[1]:
        return model[0], model[1]
    raise CalibError("--letterbox needs --resize HEIGHTxWIDTH, since the model does not fix its size")


def _resized(image: Size, resize: Resize) -> Size:
    if resize.exact:
        return resize.exact
    short, long = sorted(image)
    if resize.shortest and not (resize.longest and long * resize.shortest > resize.longest * short):
        # The longer side is rounded down, as in torchvision and transformers.
        return image[0] * resize.shortest // short, image[1] * resize.shortest // short
    return _scaled(image, (resize.longest or long) / long)


def _fitted(image: Size, model: Sides) -> Size:
    height, width = model
    if height and width:
        return height, width
    return _scaled(image, height / image[0] if height else width / image[1] if width else 1)


def _scaled(image: Size, ratio: float) -> Size:
    return max(round(image[0] * ratio), 1), max(round(image[1] * ratio), 1)
