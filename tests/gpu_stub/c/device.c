// Eight cards of one model, which STUB_CAPABILITY, STUB_MEMORY_MIB and STUB_NAME describe.
#include "stub.h"
#include <dlfcn.h>
#include <stdio.h>

static int current;

int current_device(void) {
  return current;
}

int capability(void) {
  return setting("STUB_CAPABILITY");
}

size_t total_memory(void) {
  return setting("STUB_MEMORY_MIB") * MIB;
}

int shared_memory_per_block(void) {
  return setting("STUB_SHARED_BYTES");
}

// The runtime and the driver number their attributes alike. Those that no setting gives are an H100's.
static int attribute(CUdevice_attribute which) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return capability() / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return capability() % 10;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return shared_memory_per_block();
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return shared_memory_per_block() + 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return 49152;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return 2147483647;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y: return 65535;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return 65535;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: return 65536;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return 65536;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return 2048;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR: return 32;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return 132;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: return 1980000;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return 2619000;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return 5120;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return 50 * MIB;
    default: return 0;
  }
}

int cudaDeviceGetAttribute(int *answer, int which) {
  *answer = attribute(which);
  return 0;
}

CUresult cuDeviceGetAttribute(int *answer, CUdevice_attribute which, CUdevice device) {
  return cudaDeviceGetAttribute(answer, which);
}

int cudaGetDeviceProperties(struct cudaDeviceProp *card) {
  *card = (struct cudaDeviceProp){
      .totalGlobalMem = total_memory(),
      .major = capability() / 10,
      .minor = capability() % 10,
      .warpSize = attribute(CU_DEVICE_ATTRIBUTE_WARP_SIZE),
      .sharedMemPerBlock = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK),
      .sharedMemPerBlockOptin = shared_memory_per_block(),
      .sharedMemPerMultiprocessor = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
      .regsPerBlock = attribute(CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK),
      .regsPerMultiprocessor = attribute(CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR),
      .maxThreadsPerBlock = attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK),
      .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {2147483647, 65535, 65535},
      .multiProcessorCount = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
      .l2CacheSize = attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE),
      .maxThreadsPerMultiProcessor = attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR),
      .maxBlocksPerMultiProcessor = attribute(CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR),
      .memoryBusWidth = attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH),
  };
  snprintf(card->name, sizeof card->name, "%s", getenv("STUB_NAME"));
  return 0;
}

ANSWERS(cudaGetDeviceCount, 8)
ANSWERS(cudaGetDevice, current)
ANSWERS(cudaDriverGetVersion, 13000)
ANSWERS(cudaRuntimeGetVersion, 13000)
ANSWERS(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 2)

int cudaSetDevice(int device) {
  current = device;
  return 0;
}

int cudaDeviceGetStreamPriorityRange(int *lowest, int *highest) {
  *lowest = 0;
  *highest = -5;
  return 0;
}

int cudaGetDriverEntryPointByVersion(char *name, void **function, int version, long flags, int *status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (status) *status = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return 0;
}

// NVIDIA's Python bindings find every function this way. cuda.h renames it to cuGetProcAddress_v2.
CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
  return cudaGetDriverEntryPointByVersion((char *)name, function, version, flags, (int *)status);
}

CUresult cuDriverGetVersion(int *version) {
  return cudaDriverGetVersion(version);
}

CUresult cuDeviceGetCount(int *count) {
  return cudaGetDeviceCount(count);
}

// This must fail, or NVRTC calls through the table and crashes.
CUresult cuGetExportTable(const void **table, const CUuuid *id) {
  return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuDeviceGet(CUdevice *device, int index) {
  *device = index;
  return 0;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  *context = (void *)1;
  return 0;
}

CUresult cuCtxGetDevice(CUdevice *device) {
  *device = current;
  return 0;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
  *is_active = device == current;
  return 0;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = "refused by the GPU stub";
  return 0;
}
