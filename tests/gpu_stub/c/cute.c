// Kernels in NVIDIA's CuTe DSL, which FlashAttention 4 and cuDNN's front end compile at their first use.
//
// Its runtime library has a private copy of the CUDA runtime, behind names with an underscore. These stand in for them.
#include "stub.h"

int cudaGetDevice(int *device);
int cudaGetDeviceCount(int *count);
int cudaDeviceGetAttribute(int *answer, int which);
int cudaMemsetAsync(void *pointer, int value, size_t size);

#define SUCCEEDS(name) \
  int name(void) { \
    return 0; \
  }

SUCCEEDS(_cudaSetDevice)
SUCCEEDS(_cudaFuncSetAttribute)
SUCCEEDS(_cudaKernelSetAttributeForDevice)
SUCCEEDS(_cudaLibraryUnload)
SUCCEEDS(_cuTensorMapEncodeTiled)
SUCCEEDS(_cuTensorMapReplaceAddress)
ANSWERS(_cuKernelGetAttribute, 0)
MAKES_HANDLE(_cudaLibraryGetKernel)

int _cudaLibraryLoadData(void **library) {
  note("load module\n");
  *library = calloc(1, 64);
  return 0;
}

int _cudaGetDevice(int *device) {
  return cudaGetDevice(device);
}

int _cudaGetDeviceCount(int *count) {
  return cudaGetDeviceCount(count);
}

int _cuDeviceGet(CUdevice *device, int index) {
  return cuDeviceGet(device, index);
}

int _cudaDeviceGetAttribute(int *answer, int which) {
  return cudaDeviceGetAttribute(answer, which);
}

int _cudaMemsetAsync(void *pointer, int value, size_t size) {
  return cudaMemsetAsync(pointer, value, size);
}

// The runtime's launch configuration begins as the driver's does.
int _cudaLaunchKernelEx(const CUlaunchConfig *call) {
  return cuLaunchKernelEx(call, (CUfunction) "cute", NULL, NULL);
}

// The real one also asks that private runtime for the devices, and loads the kernels onto each.
int cuda_dialect_init_library_once(void **library, int (*load)(void **)) {
  return *library ? 0 : load(library);
}
