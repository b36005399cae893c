"""Builds Transformers' own class for a checkpoint, with its weights or with only their shapes."""

import contextlib
import inspect
import warnings
from collections.abc import Iterator
from typing import Any

import safetensors.torch
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tessella.errors import TessellaError, UnsupportedError, _ArgumentError
from tessella.frontends.hub._checkpoint import (
    Checkpoint,
    MissingFileError,
    UnreachableError,
    damaged,
)
from tessella.frontends.hub._weight_files import weight_files

_LONGEST_MESSAGE = 200
_OWN_CODE = "build it in a file of your own, and give FILE.py:NAME"


class HubModel:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.name = checkpoint, checkpoint.name
        stored = _without_kernels(checkpoint.config)
        self._check_unquantised(stored)
        kind = stored.get("model_type")
        if kind is None:
            raise UnsupportedError(
                f"{self.name} is not a Transformers model, as its config has no model_type; "
                f"{_OWN_CODE}"
            )
        if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
            raise self._unknown(f"the model_type {kind!r:.60}")
        with self.blamed("its config.json"):
            self.config: Any = transformers.CONFIG_MAPPING[kind].from_dict(stored)
            self.is_half = self.config.dtype in (torch.float16, torch.bfloat16)
            self.cls = self._class()
        self.keywords = inspect.signature(self.cls.forward).parameters
        self.is_causal = self.cls.__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
        # Torch's own attention hides padding with minus infinity, for which a port needs launches.
        has_decoder = self.is_causal or self.config.is_encoder_decoder
        is_text_encoder = self.cls.main_input_name == "input_ids" and not has_decoder
        self._options = {"attn_implementation": "eager"} if is_text_encoder else {}

    def without_weights(self, dtype: str) -> Any:
        """Its parameters are on the meta device. Its buffers, such as masks, have their values."""
        with self.blamed("its config.json"):
            with torch.device("meta"):
                module = self.cls._from_config(
                    self.config, dtype=getattr(torch, dtype), **self._options
                )
            for part in module.modules():
                for name, buffer in list(part.named_buffers(recurse=False)):
                    setattr(part, name, torch.zeros_like(buffer, device="cpu"))
                part._is_hf_initialized = False
            module.initialize_weights()
        return module.eval()

    def with_weights(self, dtype: str) -> Any:
        tensors = self._tensors()
        with self.blamed("its weights"):
            module, found = self.cls.from_pretrained(
                None,
                config=self.config,
                state_dict=tensors,
                dtype=getattr(torch, dtype),
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **self._options,
            )
        lacking = sorted([*found["missing_keys"], *(each[0] for each in found["mismatched_keys"])])
        if lacking:  # Transformers has drawn them at random
            raise _ArgumentError(
                f"{self.name} lacks weights that {self.cls.__name__} needs, such as {lacking[0]}; "
                "check that its config.json and its weights belong together"
            )
        return module.eval()

    @contextlib.contextmanager
    def blamed(self, what: str) -> Iterator[None]:
        """Turns what Transformers raises into one line."""
        try:
            yield
        except (TessellaError, MemoryError):
            raise
        except Exception as error:  # the libraries raise no narrower class
            message = " ".join(str(error).split())[:_LONGEST_MESSAGE].rstrip(".")
            raise _ArgumentError(
                f"Transformers cannot use {self.name} with {what} ({type(error).__name__}: "
                f"{message}); mend that, or {_OWN_CODE}"
            ) from None

    def _class(self) -> Any:
        for name in self.config.architectures or ():
            cls = getattr(transformers, name, None)
            if isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel):
                return cls
            raise self._unknown(f"the architecture {name!r:.60}")
        classes = transformers.MODEL_MAPPING[type(self.config)]
        return classes[0] if isinstance(classes, tuple | list) else classes

    def _unknown(self, what: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self.name} has {what}, which Transformers {transformers.__version__} lacks, and a "
            f"model's own code is never run; upgrade Transformers, or {_OWN_CODE}"
        )

    def _check_unquantised(self, stored: dict[str, Any]) -> None:
        for config in (stored, *(each for each in stored.values() if isinstance(each, dict))):
            if config.get("quantization_config") or config.get("quantization"):
                raise self._quantised("its config.json says")

    def _quantised(self, sign: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self.name} is quantised, as {sign}; use the unquantised checkpoint, and choose "
            "formats with --policy"
        )

    def _tensors(self) -> dict[str, Any]:
        try:
            paths = weight_files(self.checkpoint)
        except UnreachableError:
            raise
        except MissingFileError as error:
            raise MissingFileError(f"{error}. Weights are read only as safetensors") from None
        tensors: dict[str, Any] = {}
        for path in paths:
            try:
                tensors |= safetensors.torch.load_file(path)
            except (OSError, safetensors.SafetensorError) as error:
                raise damaged(path, error) from None
        for name, tensor in tensors.items():
            if name.endswith("weight") and (tensor.itemsize < 2 or not tensor.is_floating_point()):
                raise self._quantised(f"its {name} is {tensor.dtype}")
        return tensors


def _without_kernels(config: dict[str, Any]) -> dict[str, Any]:
    """A key such as `attn_implementation` can name code on the hub, which would then be run."""
    return {
        key: _without_kernels(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if "_implementation" not in key
    }


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hides Transformers' own advice and progress bars."""
    logging: Any = transformers.utils.logging
    level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"(transformers|torch)\b")
            yield
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()
