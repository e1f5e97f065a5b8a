// Matrix products. Each is noted as: m, n, k, batch, the bytes of an input and of an output value, whether it adds to
// its output, and whether everything is aligned to 16 bytes, as the tensor cores want it.
#include "stub.h"

#define STATUS_NOT_SUPPORTED 15

typedef struct {
  void *data;
  int type;
  long stride;  // between columns
} Matrix;

static int bytes_of(int type) {
  if (type == CUDA_R_32F) return 4;
  return type >= CUDA_R_8F_E4M3 ? 1 : 2;
}

static bool is_aligned(Matrix x) {
  return (size_t)x.data % 16 == 0 && x.stride * bytes_of(x.type) % 16 == 0;
}

static int product(long m, long n, long k, long batch, Matrix a, Matrix b, float *beta, Matrix out) {
  bool aligned = is_aligned(a) && is_aligned(b) && is_aligned(out);
  bool adds = is_on_device(beta) || *beta != 0;
  note("gemm %ld %ld %ld %ld %d %d %d %d\n", m, n, k, batch, bytes_of(a.type), bytes_of(out.type), adds, aligned);
  if (!is_on_device(a.data) || !is_on_device(b.data) || !is_on_device(out.data)) return STATUS_NOT_SUPPORTED;
  if (bytes_of(a.type) == 1 && !aligned) return STATUS_NOT_SUPPORTED;  // fp8 has no kernel for that
  return 0;
}

MAKES_HANDLE(cublasCreate_v2)

int cublasGemmStridedBatchedEx(void *handle, int a_order, int b_order, int m, int n, int k, void *alpha, void *a,
                               int a_type, int lda, long a_step, void *b, int b_type, int ldb, long b_step, void *beta,
                               void *c, int c_type, int ldc, long c_step, int batch) {
  return product(m, n, k, batch, (Matrix){a, a_type, lda}, (Matrix){b, b_type, ldb}, beta, (Matrix){c, c_type, ldc});
}

int cublasGemmEx(void *handle, int a_order, int b_order, int m, int n, int k, void *alpha, void *a, int a_type,
                 int lda, void *b, int b_type, int ldb, void *beta, void *c, int c_type, int ldc) {
  return product(m, n, k, 1, (Matrix){a, a_type, lda}, (Matrix){b, b_type, ldb}, beta, (Matrix){c, c_type, ldc});
}

int cublasSgemmStridedBatched(void *handle, int a_order, int b_order, int m, int n, int k, void *alpha, void *a,
                              int lda, long a_step, void *b, int ldb, long b_step, void *beta, void *c, int ldc,
                              long c_step, int batch) {
  int fp32 = CUDA_R_32F;
  return product(m, n, k, batch, (Matrix){a, fp32, lda}, (Matrix){b, fp32, ldb}, beta, (Matrix){c, fp32, ldc});
}

int cublasSgemm_v2(void *handle, int a_order, int b_order, int m, int n, int k, void *alpha, void *a, int lda, void *b,
                   int ldb, void *beta, void *c, int ldc) {
  return cublasSgemmStridedBatched(handle, a_order, b_order, m, n, k, alpha, a, lda, 0, b, ldb, 0, beta, c, ldc, 0, 1);
}

// cuBLASLt, which takes the products in fp8

typedef struct {
  int type;
  long rows;
  long columns;
  long stride;
} Layout;

MAKES_HANDLE(cublasLtMatmulDescCreate)
MAKES_HANDLE(cublasLtMatmulPreferenceCreate)

int cublasLtMatrixLayoutCreate(Layout **layout, int type, long rows, long columns, long stride) {
  *layout = malloc(sizeof(Layout));
  **layout = (Layout){type, rows, columns, stride};
  return 0;
}

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *results, int *found) {
  *found = 1;
  return 0;
}

int cublasLtMatmul(void *handle, void *operation, void *alpha, void *a, Layout *a_layout, void *b, Layout *b_layout,
                   void *beta, void *c, Layout *c_layout, void *d, Layout *d_layout) {
  long m = d_layout->rows;
  long n = d_layout->columns;
  long k = a_layout->rows * a_layout->columns / m;
  Matrix left = {a, a_layout->type, a_layout->stride};
  Matrix right = {b, b_layout->type, b_layout->stride};
  return product(m, n, k, 1, left, right, beta, (Matrix){d, d_layout->type, d_layout->stride});
}
