// NCCL sends nothing. Each call is noted as its name, its bytes and its root, so that ranks can be compared.
#include "stub.h"

// By ncclDataType_t: int8, uint8, int32, uint32, int64, uint64, fp16, fp32, fp64, bf16, and the two fp8 types.
static const int BYTES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};

static int collective(const char *name, size_t count, int type, int root) {
  note("nccl %s %zu %d\n", name, count * BYTES[type], root);
  return 0;
}

MAKES_HANDLE(ncclCommInitRankConfig)
MAKES_HANDLE(ncclCommInitRank)

int ncclCommGetAsyncError(void *communicator, int *error) {
  *error = 0;
  return 0;
}

int ncclAllReduce(void *from, void *to, size_t count, int type) {
  return collective("all_reduce", count, type, -1);
}

int ncclReduce(void *from, void *to, size_t count, int type, int operation, int root) {
  return collective("reduce", count, type, root);
}

int ncclBcast(void *buffer, size_t count, int type, int root) {
  return collective("broadcast", count, type, root);
}

int ncclBroadcast(void *from, void *to, size_t count, int type, int root) {
  return collective("broadcast", count, type, root);
}

int ncclAllGather(void *from, void *to, size_t count, int type) {
  return collective("all_gather", count, type, -1);
}

int ncclReduceScatter(void *from, void *to, size_t count, int type) {
  return collective("reduce_scatter", count, type, -1);
}
