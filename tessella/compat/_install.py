"""Makes `import ttl`, or `import tessellate_ipu` and its backend's spellings, work until undone."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
from jax.extend.core import Primitive

from tessella.chips import _catalog
from tessella.chips._description import Device, DeviceLike
from tessella.compat import _backend
from tessella.compat._backend import IpuDevice
from tessella.errors import UnsupportedError

_PACKAGE = "tessella.compat.tessellate_ipu"
_patches = contextlib.ExitStack()


def install(device: DeviceLike = "gc200") -> contextlib.AbstractContextManager[Any]:
    """Lets a TessellateIPU program run unchanged, on a simulated `device`.

    `install("ttl")` instead makes `import ttl` give `tessella.ttl`. Call either before the
    program's imports. It lasts until `uninstall`, or to the end of a `with`.
    """
    if device == "ttl":
        package = importlib.import_module("tessella.ttl")
        for name, module in {
            "ttl": package,
            "ttl.math": package.math,
            "ttl.block": package.block,
        }.items():
            _alias(name, module)
    else:
        _install_ipu(_catalog.device(device))
    scope = contextlib.ExitStack()
    scope.callback(uninstall)
    return scope


def _install_ipu(chip: Device) -> None:
    if chip.family != "ipu":
        raise UnsupportedError(f"{chip.name} is not an IPU; install gc2, gc200, bow or c600")
    uninstall()
    _backend.installed_chips.append(chip)
    _patches.callback(_backend.installed_chips.clear)
    importlib.import_module(_PACKAGE)
    for name in [name for name in sys.modules if name.startswith(_PACKAGE)]:
        _alias(name.removeprefix("tessella.compat."), sys.modules[name])
    replacements = {
        (jax, "jit"): _jit(jax.jit),
        (jax, "device_put"): _device_put(jax.device_put),
        (jax, "default_device"): _default_device(jax.default_device),
        (jax, "default_backend"): lambda: "ipu",
        (jax, "devices"): _for_ipu(jax.devices, _ipus),
        (jax, "local_devices"): _for_ipu(jax.local_devices, _ipus),
        (jax, "device_count"): _for_ipu(jax.device_count, lambda: 1),
        (jax, "local_device_count"): _for_ipu(jax.local_device_count, lambda: 1),
        (jax.core, "Primitive"): Primitive,
        (jax.Device, "__call__"): lambda _: _ipus()[0],  # `Array.device` was a method
    }
    for (owner, name), value in replacements.items():
        _patches.enter_context(mock.patch.object(owner, name, value, create=True))


def uninstall() -> None:
    """Puts JAX and `sys.modules` back as they were. Without an `install`, it does nothing."""
    _patches.close()


def _alias(name: str, module: Any) -> None:
    if name in sys.modules:
        _patches.callback(sys.modules.__setitem__, name, sys.modules[name])
    else:
        _patches.callback(sys.modules.pop, name, None)
    sys.modules[name] = module


def _ipus() -> list[IpuDevice]:
    return [IpuDevice(_backend.chip())]


def _for_ipu(original: Callable[..., Any], answer: Callable[[], Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return answer() if "ipu" in (*args, kwargs.get("backend")) else original(*args, **kwargs)

    return replacement


def _device_put(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def device_put(x: Any, device: Any = None, **options: Any) -> Any:
        return original(x, None if isinstance(device, IpuDevice) else device, **options)

    return device_put


def _default_device(original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda device: original(None if isinstance(device, IpuDevice) else device)


def _jit(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def jit(fun: Any = None, /, *, backend: Any = None, device: Any = None, **options: Any) -> Any:
        if fun is None:
            return functools.partial(jit, backend=backend, device=device, **options)
        # `jax.devices()[0]` was the IPU, so only `backend` asks for the CPU's path.
        platform = backend or (device and "ipu")
        if platform is None:
            return original(fun, **options)
        if platform not in ("ipu", "cpu"):
            return original(fun, backend=backend, device=device, **options)

        @functools.wraps(fun)
        def on_backend(*args: Any, **kwargs: Any) -> Any:
            chip = device.chip if isinstance(device, IpuDevice) else _backend.chip()
            with _backend.on_cpu_backend(platform == "cpu"), _catalog.default_device(chip):
                return fun(*args, **kwargs)

        return original(on_backend, **options)

    return jit
