// Streams, events and kernel launches. A launch is noted, and refused if no GPU would take it.
#include "stub.h"

MAKES_HANDLE(cudaStreamCreateWithPriority)
MAKES_HANDLE(cudaStreamCreateWithFlags)
MAKES_HANDLE(cudaEventCreateWithFlags)
MAKES_HANDLE(cudaEventCreate)

int cudaStreamIsCapturing(void *stream, int *status) {
  *status = cudaStreamCaptureStatusNone;
  return 0;
}

int cudaStreamGetCaptureInfo(void *stream, int *status) {
  return cudaStreamIsCapturing(stream, status);
}

// Everything takes equally long, so all candidates tie, and long enough that a timing needs the fewest repeats.
int cudaEventElapsedTime(float *milliseconds) {
  *milliseconds = 400;
  return 0;
}

int cudaStreamSynchronize(void) {
  note("sync stream\n");
  return 0;
}

int cudaDeviceSynchronize(void) {
  note("sync device\n");
  return 0;
}

int cudaEventSynchronize(void) {
  note("sync event\n");
  return 0;
}

typedef struct {
  unsigned x, y, z;
} Extent;

typedef struct {
  Extent grid;
  Extent block;
  size_t shared_bytes;
  void *stream;
} Launch;

static __thread Launch pending;
static __thread int last_error;

static int launch(const char *name, Launch call) {
  note("kernel %s\n", name);
  bool is_empty = !call.grid.x || !call.grid.y || !call.grid.z;
  bool grid_fits = call.grid.y <= 65535 && call.grid.z <= 65535;
  bool block_fits = call.block.x * call.block.y * call.block.z <= 1024;
  if (!is_empty && grid_fits && block_fits && call.shared_bytes <= shared_memory_per_block()) return 0;
  last_error = cudaErrorInvalidConfiguration;
  return last_error;
}

int cudaGetLastError(void) {
  int error = last_error;
  last_error = 0;
  return error;
}

// The runtime, through which torch's own kernels come

void *__cudaRegisterFatBinary(void *binary) {
  return calloc(1, 64);
}

int __cudaPushCallConfiguration(Extent grid, Extent block, size_t shared_bytes, void *stream) {
  pending = (Launch){grid, block, shared_bytes, stream};
  return 0;
}

int __cudaPopCallConfiguration(Extent *grid, Extent *block, size_t *shared_bytes, void **stream) {
  *grid = pending.grid;
  *block = pending.block;
  *shared_bytes = pending.shared_bytes;
  *stream = pending.stream;
  return 0;
}

int __cudaGetKernel(void **kernel, void *function) {
  *kernel = function;
  return 0;
}

int cudaLaunchKernel(void *function, Extent grid, Extent block, void **arguments, size_t shared_bytes) {
  return launch("aten", (Launch){grid, block, shared_bytes});
}

int __cudaLaunchKernel(void *function, Extent grid, Extent block, void **arguments, size_t shared_bytes) {
  return cudaLaunchKernel(function, grid, block, arguments, shared_bytes);
}

int cudaLaunchKernelExC(Launch *call) {
  return launch("aten", *call);
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *about) {
  *about = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = 1024,
      .binaryVersion = capability(),
      .ptxVersion = capability(),
  };
  return 0;
}

// The driver, through which Triton's kernels come. A function's handle is its name.

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  note("load module\n");
  *module = (void *)1;
  return 0;
}

CUresult cuModuleLoad(CUmodule *module, const char *path) {
  return cuModuleLoadData(module, path);
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = (void *)strdup(name);
  return 0;
}

CUresult cuFuncGetAttribute(int *answer, CUfunction_attribute which, CUfunction function) {
  *answer = 0;
  if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *answer = 1024;
  if (which == CU_FUNC_ATTRIBUTE_NUM_REGS) *answer = 32;
  return 0;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void **arguments,
                        void **extra) {
  return launch((char *)function, (Launch){{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes});
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *call, CUfunction function, void **arguments, void **extra) {
  return cuLaunchKernel(function, call->gridDimX, call->gridDimY, call->gridDimZ, call->blockDimX, call->blockDimY,
                        call->blockDimZ, call->sharedMemBytes, call->hStream, arguments, extra);
}
