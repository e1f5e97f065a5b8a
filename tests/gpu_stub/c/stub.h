// What the stub's files share. tests/gpu_stub/__init__.py says what the stub is.
//
// Only cuda.h is included for its functions. The others are defined with just the leading arguments that the stub
// reads, which the calling convention allows.
#pragma once
#define _GNU_SOURCE
#include <cuda.h>
#include <driver_types.h>
#include <library_types.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#define MIB (1L << 20)

// A call that makes an opaque handle.
#define MAKES_HANDLE(name) \
  int name(void **handle) { \
    *handle = calloc(1, 64); \
    return 0; \
  }

// A call that answers with one number.
#define ANSWERS(name, value) \
  int name(int *answer) { \
    *answer = value; \
    return 0; \
  }

// Adds a line to the trace. tests/gpu_stub/traces.py reads them.
void note(const char *format, ...);

long setting(const char *variable);
int capability(void);  // as in sm_90
int shared_memory_per_block(void);
int current_device(void);
size_t total_memory(void);
bool is_on_device(const void *pointer);
