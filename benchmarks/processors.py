"""Check the image, sound and text readers against transformers, and the reading of a PyTorch DataLoader.

It needs the speech in Debian's alsa-utils. The exit status is 1 if any differs.
"""

import json
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import corpus
import numpy as np
import soundfile
import soxr
import stateful
import tables
import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from transformers.image_transforms import convert_to_rgb

from calib.api.data import open_dataset
from calib.core.dataset import Feed, InputSpec

IMAGE_MODELS = {
    "microsoft/resnet-50": "ConvNext",
    "google/vit-base-patch16-224": "ViT",
    "facebook/dinov2-small": "Bit",
    "facebook/detr-resnet-50": "Detr",
}
OTHER_PROCESSORS = (
    *("Beit", "Blip", "ChineseCLIP", "CLIP", "ConditionalDetr", "DeformableDetr", "DeiT"),
    *("MobileNetV1", "MobileNetV2", "MobileViT", "RTDetr", "Segformer", "Siglip"),
)
SOUND_MODELS = {"facebook/wav2vec2-base-960h": ("batch", "time"), "openai/whisper-tiny": ("batch", 80, 3000)}
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT_MODELS = ("sentence-transformers/all-MiniLM-L6-v2", "FacebookAI/roberta-base", "distilbert/distilgpt2")
SIZES = ((500, 375), (333, 500), (224, 224), (97, 131), (641, 203), (1200, 801))
TOLERANCE = 1e-4
"""transformers computes Whisper's spectrogram in float32, which takes most of this."""

Row = tuple[str, int, float]


def _compared(title: str, data: Any, specs: list[InputSpec], expected: list[Feed], **options: Any) -> Row:
    largest = 0.0
    for sample, wanted in zip(open_dataset(data, specs, **options).samples, expected, strict=True):
        for name, array in sample.load().items():
            same_shape = array.shape == wanted[name].shape
            largest = max(largest, float(np.abs(array - wanted[name]).max()) if same_shape else np.inf)
    return title, len(expected), largest


def images(folder: Path) -> Iterator[Row]:
    """Photographs of many sizes and modes, some of them stored on their side."""
    paths = []
    modes = cycle([("RGB", "jpg"), ("L", "jpg"), ("P", "png"), ("RGBA", "png"), ("CMYK", "jpg")])
    for number, (photo, size) in enumerate(zip(corpus.photographs("calibration"), cycle(SIZES))):
        (mode, suffix), exif = next(modes), Image.Exif()
        exif[0x0112] = number % 8 + 1
        paths.append(folder / f"{number}.{suffix}")
        image = photo.resize(size).convert(mode)
        if mode == "RGBA":
            image.putalpha(image.getchannel("G"))
        image.save(paths[-1], exif=exif)
    # The processors' own conversion lays transparency on white; load_image would drop it first.
    loaded = [convert_to_rgb(ImageOps.exif_transpose(Image.open(path)), return_numpy=True) for path in paths]
    configs = {
        repo: (Path(hf_hub_download(repo, "preprocessor_config.json")), kind) for repo, kind in IMAGE_MODELS.items()
    }
    for kind in OTHER_PROCESSORS:
        # As little as an old file says, so that the class's own defaults are checked.
        size = {"height": 256, "width": 256} if kind == "RTDetr" else 256
        config = {"image_processor_type": f"{kind}ImageProcessor", "size": size, "crop_size": 224}
        (folder / f"{kind}.json").write_text(
            json.dumps(config | {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2] * 3})
        )
        configs[f"{kind}, with its defaults"] = folder / f"{kind}.json", kind
    specs = [InputSpec("pixel_values", np.dtype(np.float32), ("batch", 3, "height", "width"))]
    for title, (path, kind) in configs.items():
        processor = getattr(transformers, f"{kind}ImageProcessorPil").from_dict(json.loads(path.read_text()))
        expected = [processor(image, return_tensors="np") for image in loaded]
        yield _compared(title, folder, specs, expected, preprocessor=path)
    processor = transformers.CLIPProcessor(transformers.CLIPImageProcessorPil(), _tokenizer(TEXT_MODELS[0]))
    with tempfile.TemporaryDirectory() as saved:
        processor.save_pretrained(saved)
        expected = [processor.image_processor(image, return_tensors="np") for image in loaded]
        yield _compared("processor_config.json", folder, specs, expected, preprocessor=f"{saved}/processor_config.json")


def _tokenizer(repo: str) -> Any:
    return transformers.AutoTokenizer.from_pretrained(repo)


def sounds(folder: Path) -> Iterator[Row]:
    """Speech at 48 kHz, and a recording that is longer than the 30 seconds that Whisper takes."""
    recordings = [soundfile.read(path, dtype="float32") for path in stateful.SPEECH]
    recordings.append((np.concatenate([wave for wave, _ in recordings] * 4), recordings[0][1]))
    (folder / "speech").mkdir()
    for number, (wave, rate) in enumerate(recordings):
        soundfile.write(folder / f"speech/{number}.wav", wave, rate, "FLOAT")
    waves = [soxr.resample(wave, rate, 16000) for wave, rate in recordings]
    for repo, shape in SOUND_MODELS.items():
        extractor = transformers.AutoFeatureExtractor.from_pretrained(repo)
        expected = [extractor(wave, sampling_rate=16000, return_tensors="np") for wave in waves]
        specs = [InputSpec(extractor.model_input_names[0], np.dtype(np.float32), shape)]
        path = hf_hub_download(repo, "preprocessor_config.json")
        yield _compared(repo, folder / "speech", specs, expected, preprocessor=path)


def long_texts(folder: Path) -> Iterator[Row]:
    """Windows against the tokens of the whole file at once, and chats against the model's template."""
    prose, specs = corpus.texts("calibration"), [InputSpec("input_ids", np.dtype(np.int64), ("batch", "length"))]
    (path := folder / "long.txt").write_text("\n\n".join(prose), "utf-8")
    for repo, before, after in ((CHAT_MODEL, [], []), ("FacebookAI/xlm-roberta-base", [0], [2])):
        # AutoTokenizer would put its class's own steps in place of some in the file.
        file, size = hf_hub_download(repo, "tokenizer.json"), 256 - len(before + after)
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=file)
        ids = tokenizer("\n\n".join(prose), add_special_tokens=False).input_ids
        starts = range(0, len(ids) - size + 1, size)
        expected = [{"input_ids": np.array([before + ids[at : at + size] + after])} for at in starts]
        yield _compared(f"{repo}, windows", path, specs, expected, tokenizer=file, window=256)
    tokenizer = _tokenizer(CHAT_MODEL)
    turns = [{"role": role, "content": text} for role, text in zip(cycle(["user", "assistant"]), prose[:6])]
    chats = [turns[:count] for count in range(1, 7)]
    expected = [
        tokenizer.apply_chat_template(chat, add_generation_prompt=len(chat) % 2 == 1, return_tensors="np")
        for chat in chats
    ]
    yield _compared(
        f"{CHAT_MODEL}, chats", chats, specs, expected, tokenizer=hf_hub_download(CHAT_MODEL, "tokenizer.json")
    )


def texts(folder: Path) -> Iterator[Row]:
    """Prose, other scripts, and a text that is longer than any of the models takes."""
    prose = corpus.texts("calibration")
    lines = [*prose[:200], "Déjà vu: naïve façade, 東京, مرحبا 🙂", "a [SEP] b </s> c", " ".join(prose[:200])]
    path = folder / "lines.txt"
    path.write_text("\n".join(lines), "utf-8")
    for repo in TEXT_MODELS:
        tokenizer = _tokenizer(repo)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        file = hf_hub_download(repo, "tokenizer.json")
        for title, length, group, settings in [
            ("open length", "length", 1, {}),
            ("fixed length", 64, 1, {"padding": "max_length", "max_length": 64}),
            ("batches of 8", "length", 8, {"padding": True}),
        ]:
            groups = (lines[start : start + group] for start in range(0, len(lines), group))
            expected = [tokenizer(each, truncation=True, return_tensors="np", **settings) for each in groups]
            specs = [InputSpec(name, np.dtype(np.int64), ("batch", length)) for name in expected[0]]
            yield _compared(f"{repo}, {title}", path, specs, expected, tokenizer=file, batch_size=group)


def vocabularies(folder: Path) -> Iterator[Row]:
    """BERT's tokenizers from their vocab.txt, with no settings beside it."""
    lines = [*corpus.texts("calibration")[:200], "Déjà vu: naïve façade, 東京 [MASK] 🙂"]
    specs = [InputSpec("input_ids", np.dtype(np.int64), ("batch", "length"))]
    for repo in ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "google-bert/bert-base-cased"):
        path = shutil.copy(hf_hub_download(repo, "vocab.txt"), folder)
        expected = list(map(partial(_tokenizer(repo), return_tensors="np"), lines))
        yield _compared(f"{repo}, vocab.txt", lines, specs, expected, tokenizer=path)


def pytorch() -> Iterator[Row]:
    """A Dataset of (image, label), and a DataLoader over it."""
    pixels = torch.randn(10, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    dataset = torch.utils.data.TensorDataset(pixels, torch.arange(10))
    specs = [InputSpec("x", np.dtype(np.float32), ("batch", 3, 8, 8))]
    for data, size in ((dataset, 1), (torch.utils.data.DataLoader(dataset, 4), 4)):
        yield _compared(type(data).__name__, data, specs, [{"x": batch.numpy()} for batch in pixels.split(size)])


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        rows = [
            *images(Path(folder)),
            *sounds(Path(folder)),
            *texts(Path(folder)),
            *long_texts(Path(folder)),
            *vocabularies(Path(folder)),
            *pytorch(),
        ]
    cells = (
        [title, str(count), f"{largest:.1g}" + ", missed" * (largest > TOLERANCE)] for title, count, largest in rows
    )
    tables.table("calib's readers against the real thing.", ["Against", "Samples", "Largest difference"], cells)
    tables.hardware("transformers", "tokenizers", "pillow", "soxr", "torch")
    raise SystemExit(1 if any(largest > TOLERANCE for *_, largest in rows) else 0)


if __name__ == "__main__":
    main()
