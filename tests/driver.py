"""Takes CPU tensors all the way to the driver, which `driver.c` stands in for. It needs a process of its own."""

import contextlib
import ctypes
import os
import re
import struct
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import triton
from triton.backends.nvidia.driver import CudaDriver

from flexattn.runtime import launches
from tests import offline

_PARAMETER = re.compile(r"\.param (?:\.align \d+ )?\.[a-z](\d+)( \.ptr)?[^,\[\n]*(?:\[(\d+)\])?")
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_uint64, ctypes.POINTER(ctypes.c_void_p))


class Driver:
    def __init__(self):
        self.folder = tempfile.TemporaryDirectory()
        path = Path(self.folder.name) / "libcuda.so.1"
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", path], check=True)
        path.with_suffix("").symlink_to(path)
        os.environ["TRITON_LIBCUDA_PATH"] = self.folder.name
        self.library = ctypes.CDLL(str(path))
        self.triton = CudaDriver()
        self.triton.get_current_device, self.triton.get_current_stream = lambda: 0, lambda device: 0
        self.triton.get_device_capability = lambda device: (9, 0)
        # By handle: the name, the hash, and for each parameter its bytes and whether they start with an address
        self.kernels = {}
        triton.knobs.runtime.kernel_load_end_hook.add(self._note_kernel)

    def _note_kernel(self, module, handle, name, files, digest):
        ptx = Path(files[f"{name}.ptx"]).read_text()
        found = _PARAMETER.findall(ptx[ptx.index(f".entry {name}") :].partition(")")[0])
        self.kernels[handle] = name, digest, [(int(n or int(bits) // 8) or 1, bool(ptr or n)) for bits, ptr, n in found]

    @contextlib.contextmanager
    def launching(self, backend, directly):
        with (
            offline.pretending("sm90", backend),
            mock.patch.object(triton.runtime.driver, "_active", self.triton),
            mock.patch.object(launches, "compiles_ahead", lambda device: directly),
        ):
            yield

    @contextlib.contextmanager
    def recording(self):
        """Yields a list of all that the driver is given. An address becomes its rank and its alignment."""
        seen, ranks = [], {}

        def note(config, handle, parameters):
            name, digest, sizes = self.kernels[handle]
            given = [ctypes.string_at(parameters[place], size) for place, (size, _) in enumerate(sizes)]
            for place, (_, has_address) in enumerate(sizes):
                if has_address and (address := struct.unpack_from("Q", given[place])[0]):
                    given[place] = (ranks.setdefault(address, len(ranks)), address % 16, given[place][8:])
            seen.append((name, digest, struct.unpack("7I4xQ", ctypes.string_at(config, 40)), given))

        hook, callback = ctypes.c_void_p.in_dll(self.library, "on_launch"), _Callback(note)
        hook.value = ctypes.cast(callback, ctypes.c_void_p).value
        try:
            yield seen
        finally:
            hook.value = None
