// Device memory is address space that faults if the host touches it. Copies move nothing.
#include "stub.h"
#include <sys/mman.h>

#define FIRST_ADDRESS (1L << 44)
#define MOST_BLOCKS (1 << 16)

// Every byte that is read back has this value, which makes 0.0115 in fp32 and in bf16.
#define FILLER 0x3c

static struct {
  size_t address;
  size_t size;
} blocks[MOST_BLOCKS];
static size_t block_count;
static size_t used;
static size_t next_address = FIRST_ADDRESS;  // an address is never used twice

bool is_on_device(const void *pointer) {
  return FIRST_ADDRESS <= (size_t)pointer && (size_t)pointer < next_address;
}

// STUB_TAKEN_MIB is what the context, NCCL and other processes hold. It is read each time, so a test can change it.
int cudaMemGetInfo(size_t *free, size_t *total) {
  size_t taken = used + setting("STUB_TAKEN_MIB") * MIB;
  *total = total_memory();
  *free = taken < *total ? *total - taken : 0;
  return 0;
}

int cudaMalloc(void **pointer, size_t size) {
  size_t free, total;
  cudaMemGetInfo(&free, &total);
  if (size > free || block_count == MOST_BLOCKS) return cudaErrorMemoryAllocation;

  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE;
  *pointer = mmap((void *)next_address, size, PROT_NONE, flags, -1, 0);
  if (*pointer == MAP_FAILED) return cudaErrorMemoryAllocation;
  blocks[block_count].address = next_address;
  blocks[block_count].size = size;
  block_count += 1;
  used += size;
  next_address += (size / (2 * MIB) + 2) * 2 * MIB;  // aligned as CUDA's are, with a gap
  note("malloc %zu\n", size);
  return 0;
}

int cudaFree(void *pointer) {
  for (size_t i = 0; i < block_count; i++) {
    if (blocks[i].address == (size_t)pointer) {
      munmap(pointer, blocks[i].size);
      used -= blocks[i].size;
    }
  }
  note("sync free\n");
  return 0;
}

int cudaHostAlloc(void **pointer, size_t size) {
  note("hostalloc %zu\n", size);
  return posix_memalign(pointer, 4096, size);
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *about, void *pointer) {
  *about = (struct cudaPointerAttributes){
      .type = is_on_device(pointer) ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered,
      .device = current_device(),
      .devicePointer = pointer,
  };
  return 0;
}

// Triton asks for each argument's device address, and so refuses a tensor on the CPU.
CUresult cuPointerGetAttribute(void *answer, CUpointer_attribute which, CUdeviceptr pointer) {
  *(CUdeviceptr *)answer = pointer;
  return is_on_device((void *)pointer) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

int cudaMemcpyAsync(void *to, void *from, size_t size) {
  if (is_on_device(to)) {
    note("copy %s %zu\n", is_on_device(from) ? "on_device" : "to_device", size);
    return 0;
  }
  // With STUB_MOST_FILLED, a full-size model's weights leave the host's pages untouched, and so take no memory.
  size_t most = setting("STUB_MOST_FILLED");
  if (!most || size <= most) memset(to, FILLER, size);
  note("copy to_host %zu\n", size);
  return 0;
}

int cudaMemcpy(void *to, void *from, size_t size) {
  note("sync copy\n");
  return cudaMemcpyAsync(to, from, size);
}

int cudaMemsetAsync(void *pointer, int value, size_t size) {
  note("memset %zu\n", size);
  return 0;
}
