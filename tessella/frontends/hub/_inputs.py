"""Makes a model's inputs with its own processors: of the user's samples, or else of noise."""

import functools
import itertools
import json
import pathlib
import tempfile
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from tessella.errors import UnsupportedError, _ArgumentError
from tessella.frontends.hub import _samples
from tessella.frontends.hub._checkpoint import read_json
from tessella.frontends.hub._models import HubModel
from tessella.frontends.hub._tokenizers import read_tokenizer

Batch = dict[str, Any]

_KINDS = {
    "input_ids": "text",
    "pixel_values": "image",
    "input_features": "audio",
    "input_values": "audio",
}
"""The kind of sample that each main input is made of."""
_TOKENS, _SIDE, _SECONDS, _RATE = 128, 224, 5, 16_000
"""The sizes of what neither the user nor the checkpoint gives a size to."""
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


class Inputs:
    def __init__(
        self, model: HubModel, samples: _samples.Samples, batch: int, tokens: int | None
    ) -> None:
        self._model, self._config, self._batch = model, model.config, batch
        self._samples: dict[str, list[Any]] = samples._asdict()
        self._has_decoder = "decoder_input_ids" in model.keywords
        self._rng = np.random.default_rng(0)
        self._kinds = self._kinds_taken()
        for kind in (kind for kind in self._samples if self._samples[kind]):
            if kind not in self._kinds:
                raise _ArgumentError(f"{model.name} takes no --{kind}; give {self._flags}")
        if tokens and not ("text" in self._kinds or self._has_decoder):
            warnings.warn(f"{model.name} takes no tokens, so --tokens is ignored", stacklevel=1)
        elif tokens and tokens > (self._most_tokens or tokens):
            raise _ArgumentError(
                f"{model.name} has {self._most_tokens:,} positions, not {tokens:,}; lower --tokens"
            )
        self._given_tokens = tokens

    def check_are_real(self) -> None:
        if not all(self._samples[kind] for kind in self._kinds):
            raise _ArgumentError(
                f"accuracy on noise says nothing, so tuning {self._model.name} needs samples of "
                f"your own; give {self._flags}"
            )

    def batches(self, *, holds_out: bool) -> list[Batch]:
        """Returns one of the first samples. If asked, another has the next ones, at least one."""
        count = max(len(self._samples[kind]) for kind in self._kinds)
        used = max(min(self._batch, count - holds_out), 1)
        runs = [range(used), range(used, count)][: 1 + (holds_out and count > 1)]
        with self._model.blamed("these inputs"):
            return [self._batch_of(run) for run in runs]

    def for_module(self, module: Any, batch: Batch) -> Batch:
        """Returns it in the module's dtype, and with the inputs of a decoder."""
        own = {k: x.to(module.dtype) if x.is_floating_point() else x for k, x in batch.items()}
        if self._has_decoder:
            with self._model.blamed("these inputs"):
                own["decoder_input_ids"] = self._decoded(module, own)
        return own

    @property
    def _flags(self) -> str:
        return " and ".join(f"--{kind}" for kind in self._kinds)

    def _kinds_taken(self) -> list[str]:
        """A model such as CLIP compares two kinds. One that generates is given only text."""
        cls = self._model.cls
        is_pair = all(hasattr(cls, f"get_{kind}_features") for kind in ("text", "image"))
        if is_pair and not cls.can_generate():
            return ["text", "image"]
        names = [cls.main_input_name, *_KINDS]
        for name in (name for name in names if name in _KINDS and name in self._model.keywords):
            return [_KINDS[name]]
        raise UnsupportedError(
            f"{cls.__name__} takes neither text, images nor sound; return it with its inputs from "
            "a file of your own, and give FILE.py:NAME"
        )

    def _batch_of(self, places: Sequence[int]) -> Batch:
        makers: dict[str, Any] = {
            "text": self._of_texts,
            "image": self._of_images,
            "audio": self._of_recordings,
        }
        batch: Batch = {}
        for kind in self._kinds:
            own, chosen = (
                self._samples[kind],
                itertools.islice(itertools.cycle(places), self._batch),
            )
            batch |= makers[kind]([own[place % len(own)] for place in chosen if own])
        return {k: torch.as_tensor(x) for k, x in batch.items() if k in self._model.keywords}

    # Text

    @functools.cached_property
    def _tokenizer(self) -> Any:
        tokenizer = read_tokenizer(self._model.checkpoint)
        tokenizer.padding_side = "right"
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token or tokenizer.unk_token
        return tokenizer

    @functools.cached_property
    def _most_tokens(self) -> int | None:
        config = self._config.get_text_config()
        limits = (
            getattr(config, f"max_{n}", 0) for n in ("position_embeddings", "target_positions")
        )
        return next((each for each in limits if each and each > 0), None)

    @functools.cached_property
    def _tokens(self) -> int:
        if self._given_tokens:
            return self._given_tokens
        wanted = _TOKENS
        if texts := self._samples["text"][: 2 * self._batch]:
            wanted = min(self._longest(texts), self._tokenizer.model_max_length)
        return min(wanted, self._most_tokens or wanted)

    def _longest(self, texts: Sequence[str]) -> int:
        return max(map(len, self._tokenizer(texts)["input_ids"]))

    def _of_texts(self, texts: Sequence[str]) -> Batch:
        """Padding comes last, so a causal model needs no mask, and keeps its faster attention."""
        if texts:
            options = {"padding": "max_length", "truncation": True, "max_length": self._tokens}
            made = self._tokenizer(
                texts, return_attention_mask=True, return_tensors="np", **options
            )
            ids, mask = made["input_ids"], made["attention_mask"]
            if (longest := self._longest(texts)) > self._tokens:
                cut = f"a text of {longest:,} tokens is cut to {self._tokens:,}; see --tokens"
                warnings.warn(cut, stacklevel=1)
        else:
            ids = self._random_ids()
            mask = np.ones_like(ids)
        if ids.max() >= (words := self._config.get_text_config().vocab_size):
            raise ValueError(f"its tokenizer gives the id {ids.max()}, and it has {words} words")
        batch = {"input_ids": ids}
        if not self._model.is_causal:
            # Booleans spare the chip a comparison of integers, but older classes cannot take them.
            batch["attention_mask"] = mask.astype(bool) if self._model.cls._supports_sdpa else mask
        if getattr(self._config, "type_vocab_size", 0) > 1:
            batch["token_type_ids"] = np.zeros_like(ids)
        return batch

    def _random_ids(self) -> np.ndarray:
        words = self._config.get_text_config(decoder=True).vocab_size
        return self._rng.integers(words, size=(self._batch, self._tokens))

    def _decoded(self, module: Any, batch: Batch) -> Any:
        """For real samples, these are the tokens that the model itself would choose."""
        ids = torch.as_tensor(self._random_ids())
        ids[:, 0] = getattr(self._config, "decoder_start_token_id", None) or 0
        if any(self._samples.values()) and module.can_generate() and module.device.type != "meta":
            encoded: Batch = {}
            with torch.no_grad():
                for end in range(1, ids.shape[1]):
                    made = module(
                        **batch, **encoded, decoder_input_ids=ids[:, :end], return_dict=True
                    )
                    encoded = {"encoder_outputs": (made.encoder_last_hidden_state,)}
                    ids[:, end] = made.logits[:, -1].argmax(-1)
        return ids

    # Pictures and sound

    def _processor(self, auto: Any, *, is_needed: bool) -> Any:
        """Returns None if the checkpoint has none, and none is needed."""
        checkpoint = self._model.checkpoint
        if not (paths := [*filter(None, map(checkpoint.find, _PROCESSOR_FILES))]):
            return checkpoint.fetch(_PROCESSOR_FILES[0]) if is_needed else None
        with tempfile.TemporaryDirectory() as folder:
            self._config.save_pretrained(folder)
            for path in paths:
                pathlib.Path(folder, path.name).write_text(json.dumps(read_json(path)), "utf-8")
            return auto.from_pretrained(folder, trust_remote_code=False)

    def _of_images(self, paths: Sequence[pathlib.Path]) -> Batch:
        processor = self._processor(transformers.AutoImageProcessor, is_needed=bool(paths))
        parts = (getattr(self._config, name, None) for name in ("vision_config", "encoder"))
        config = next(filter(None, parts), self._config)
        channels = getattr(config, "num_channels", 3)
        height, width = np.broadcast_to(getattr(config, "image_size", _SIDE), 2)
        if processor is None:
            shape = self._batch, channels, height, width
            return {"pixel_values": self._rng.standard_normal(shape, np.float32)}
        noise = Image.fromarray(self._rng.integers(256, size=(height, width, 3), dtype=np.uint8))
        images = list(map(_samples.picture, paths)) or [noise]
        images = [each.convert("L" if channels == 1 else "RGB") for each in images]
        return self._repeated(processor(images, return_tensors="np"))

    def _of_recordings(self, paths: Sequence[pathlib.Path]) -> Batch:
        is_raw = "input_values" in self._model.keywords and hasattr(self._config, "conv_stride")
        is_whisper = all(hasattr(self._config, x) for x in ("num_mel_bins", "max_source_positions"))
        is_needed = bool(paths) or not (is_raw or is_whisper)
        processor = self._processor(transformers.AutoFeatureExtractor, is_needed=is_needed)
        if processor is None and is_whisper:
            shape = self._batch, self._config.num_mel_bins, 2 * self._config.max_source_positions
            return {"input_features": self._rng.standard_normal(shape, np.float32)}
        rate = processor.sampling_rate if processor else _RATE
        noise = self._rng.standard_normal(_SECONDS * rate, np.float32) / 10
        if processor is None:
            return self._repeated({"input_values": noise[None]})
        sounds = [_samples.recording(path, rate) for path in paths] or [noise]
        padding = {} if hasattr(processor, "n_samples") else {"padding": True}  # Whisper's is fixed
        return self._repeated(processor(sounds, sampling_rate=rate, return_tensors="np", **padding))

    def _repeated(self, made: Any) -> Batch:
        """Fills the batch, if one sample of noise stands for all of it."""
        taken = {key: np.asarray(x) for key, x in made.items() if key in self._model.keywords}
        return {key: x.repeat(self._batch // len(x), 0) for key, x in taken.items()}
