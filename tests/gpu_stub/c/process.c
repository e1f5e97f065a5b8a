// The stub's place in a process: its settings, its trace, and the libraries that it stands in for.
#include "stub.h"
#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

static FILE *trace;

long setting(const char *variable) {
  const char *text = getenv(variable);
  return text ? atol(text) : 0;
}

// Each process that uses the GPU writes STUB_TRACES/RANK.PID.trace.
static void open_trace(void) {
  const char *folder = getenv("STUB_TRACES");
  char *path;
  if (folder && asprintf(&path, "%s/%ld.%d.trace", folder, setting("RANK"), getpid()) > 0) {
    trace = fopen(path, "w");
    free(path);
  }
  if (trace) setlinebuf(trace);  // the trainer exits without flushing
}

void note(const char *format, ...) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, open_trace);
  if (!trace) return;
  va_list values;
  va_start(values, format);
  vfprintf(trace, format, values);
  va_end(values);
}

// For what only Python knows, such as where a step begins.
void stub_note(const char *line) {
  note("%s\n", line);
}

// cuDNN's front end opens these two libraries itself, which would bypass a preloaded one.
// The last call must stay a tail call (hence -O2), as dlopen searches the folders of the library that called it.
void *dlopen(const char *name, int flags) {
  void *(*real_dlopen)(const char *, int) = dlsym(RTLD_NEXT, "dlopen");
  if (name && (strstr(name, "libcudnn.so.9") || strstr(name, "libcudart.so.13"))) name = "libcuda.so.1";
  return real_dlopen(name, flags);
}
