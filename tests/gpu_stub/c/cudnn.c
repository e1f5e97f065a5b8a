// cuDNN has one plan for everything, which needs no workspace.
#include "stub.h"

// From cudnnBackendAttributeType_t
#define TYPE_INT64 3
#define TYPE_BACKEND_DESCRIPTOR 15

MAKES_HANDLE(cudnnCreate)

int cudnnBackendCreateDescriptor(int type, void **descriptor) {
  *descriptor = calloc(1, 8);
  return 0;
}

// There is one descriptor or number of each kind, and no notes. Callers read the output, so it must be zeroed.
int cudnnBackendGetAttribute(void *descriptor, int name, int type, long wanted, long *found, void *out) {
  if (found) *found = type == TYPE_BACKEND_DESCRIPTOR || type == TYPE_INT64;
  if (out && wanted == 1 && type != TYPE_BACKEND_DESCRIPTOR) memset(out, 0, type == TYPE_INT64 ? 8 : 4);
  return 0;
}

int cudnnBackendExecute(void) {
  note("kernel cudnn\n");
  return 0;
}
