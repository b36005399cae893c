"""The machine code of this process. It is never freed, because XLA may call it at any time."""

import ctypes
import functools
import hashlib
import pathlib
import re
import sys
import threading
from typing import Any

import jax
import numpy as np

from tessella.numerics.native._runtime import ARCHITECTURES, FFI_VERSIONS, SLOTS, runtime_source

TARGET = "tessella_rows"
_MOST_KERNELS = SLOTS // 2
_OLDEST_LLVM = (20,)
"""That of llvmlite 0.45. Numba may have installed an older one."""

_lock = threading.Lock()


@functools.cache
def why_unavailable() -> str:
    """Empty if native code can run here."""
    try:
        _llvm().check_jit_execution()
        is_current = _llvm().llvm_version_info >= _OLDEST_LLVM
    except ImportError:
        is_current = False
    except OSError as error:
        return f"llvmlite cannot run: {error}"
    if not is_current:
        return 'it needs llvmlite 0.45 or newer; run pip install ".[fast]" in a clone of Tessella'
    if _ffi_version() not in FFI_VERSIONS:
        return f"it does not know the FFI of JAX {jax.__version__}; upgrade Tessella"
    architecture, _, features = _host()
    if sys.platform not in ("linux", "darwin") or architecture not in ARCHITECTURES:
        return f"it has no code for {architecture} under {sys.platform}"
    if architecture == "x86_64" and "+f16c" not in features.split(","):
        return "it needs a processor with F16C"
    return ""


@functools.cache
def has_avx512() -> bool:
    return "+avx512f" in _host()[2].split(",")


def installed(source: str) -> int | None:
    """The hash under which the handler finds this kernel, unless the table is full."""
    key = int.from_bytes(hashlib.sha256(source.encode()).digest()[:8]) >> 1 or 1
    with _lock:
        library = _library()
        if key not in library.keys and len(library.keys) < _MOST_KERNELS:
            library.add(key, source)
        return key if key in library.keys else None


def object_code(source: str, triple: str, processor: str, features: str) -> bytes:
    with _llvm().parse_assembly(source, _llvm().create_context()) as module:
        module.verify()
        code: bytes = _machine(triple, processor, features).emit_object(module)
    return code


class _Library:
    def __init__(self) -> None:
        llvm, (architecture, *processor) = _llvm(), _host()
        self.keys: set[int] = set()
        self._target = llvm.get_process_triple(), *processor
        machine = _machine.__wrapped__(*self._target)  # the engine takes it over
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        self._load(runtime_source(architecture, _ffi_version(), is_linux=sys.platform == "linux"))
        table = self._engine.get_global_value_address("tessella_kernels")
        self._table = (ctypes.c_uint64 * 2 * SLOTS).from_address(table)
        handler = ctypes.CFUNCTYPE(None)(self._engine.get_function_address("tessella_handler"))
        jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(handler), platform="cpu")
        _keep_freed_results()
        # Threads of XLA may still be in this code while Python exits.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._engine))

    def add(self, key: int, source: str) -> None:
        name = f"tessella_{key:x}"
        self._load(source.replace("@kernel(", f"@{name}("))
        slots = (self._table[place % SLOTS] for place in range(key, key + SLOTS))
        slot = next(slot for slot in slots if slot[0] in (0, key))
        slot[1] = self._engine.get_function_address(name)
        slot[0] = key
        self.keys.add(key)

    def _load(self, source: str) -> None:
        code = object_code(source, *self._target)
        self._engine.add_object_file(_llvm().ObjectFileRef.from_data(code))
        self._engine.finalize_object()


def _keep_freed_results() -> None:
    """Keeps glibc from handing a result's pages back, only to fault them in for the next call.

    Those faults take longer than a kernel. glibc keeps up to twice the largest block that a program
    has freed, if that was under 32 MiB. This block is never touched, and so costs no memory.
    """
    np.empty(31 * 2**20, np.uint8)


_made: _Library | None = None
"""Not a cache that may be cleared: XLA accepts one handler for the life of a process."""


def _library() -> _Library:
    global _made
    _made = _made or _Library()
    return _made


@functools.cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm


@functools.cache
def _machine(triple: str, processor: str, features: str) -> Any:
    target = _llvm().Target.from_triple(triple)
    return target.create_target_machine(processor, features, opt=2, jit=True)


def _host() -> tuple[str, str, str]:
    """Its architecture, processor and features."""
    llvm = _llvm()
    architecture = llvm.get_process_triple().partition("-")[0].replace("arm64", "aarch64")
    return architecture, llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def _ffi_version() -> tuple[int, ...]:
    header = pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    text = header.read_text(encoding="utf-8") if header.is_file() else ""
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", text)))
