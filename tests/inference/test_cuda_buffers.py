"""The CUDA context and buffers on a real GPU. They need pycuda and nvcc, but no engine."""

import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from edgecount.inference import CudaDevice, GpuUnavailableError
from edgecount.inference.backends.tensorrt import PinnedBuffer

pytestmark = pytest.mark.gpu
KERNEL_SOURCE = """
__global__ void halve_pixels(const unsigned char *pixels, float *output) {
    int index = blockIdx.x * blockDim.x + threadIdx.x;
    output[index] = pixels[index] / 2.0f;
}
"""


@pytest.mark.parametrize("is_integrated", [False, True], ids=["copied", "mapped as on a Jetson"])
def test_kernel_on_another_thread_reads_and_writes_buffers(is_integrated, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", SimpleNamespace(__version__="10.3.0"))  # only its version is read
    try:
        device = CudaDevice()
    except GpuUnavailableError as error:
        pytest.skip(str(error))
    from pycuda.compiler import SourceModule

    device.is_integrated = is_integrated
    pixels = np.random.default_rng(0).integers(0, 256, (2, 256, 512, 3), np.uint8)
    with device.activate_context():
        kernel = SourceModule(KERNEL_SOURCE).get_function("halve_pixels")
        stream = device.cuda.Stream()
        source, target = (PinnedBuffer(device, 2 * pixels.size, dtype) for dtype in (np.uint8, np.float32))

    def run_kernel():
        np.copyto(source.get_view(pixels.shape), pixels)
        target.get_view(pixels.shape).fill(np.nan)
        with device.activate_context():
            source.upload(pixels.shape, stream)
            addresses = np.uintp(source.address), np.uintp(target.address)
            kernel(*addresses, block=(256, 1, 1), grid=(pixels.size // 256, 1), stream=stream)
            target.download(pixels.shape, stream)
            stream.synchronize()
        return np.array(target.get_view(pixels.shape))

    with ThreadPoolExecutor(1) as pool:
        output = pool.submit(run_kernel).result()
    with device.activate_context():
        source.free()
        target.free()
    np.testing.assert_array_equal(output, pixels / 2)
