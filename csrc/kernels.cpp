// The C interface. This file is compiled into one library per instruction set, and knows nothing of Python or PyTorch.
#include "activation.h"
#include "attention.h"
#include "batch_norm.h"
#include "block_step.h"
#include "convolution.h"
#include "cross_entropy.h"
#include "decoding.h"
#include "dense.h"
#include "matmul.h"
#include "max_pool.h"
#include "norm.h"
#include "peak.h"
#include "points.h"
#include "primitives.h"
#include "schedule.h"
#include "step.h"
#include "window.h"

enum Status { kDone, kInvalid, kOutOfResources };

template <class Work>
static int guarded(Work work) {
  try {
    work();
  } catch (const std::exception&) {
    return kOutOfResources;
  }
  return kDone;
}

template <class Kernel>
static int run(const Call* call, int element_bytes) {
  if (!call->valid() || (element_bytes != 4 && element_bytes != 8)) return kInvalid;
  if (!call->keys.sums && !call->kept_lanes && few_queries(*call)) {  // only the backward kernels have sums for the keys
    return guarded([=] { element_bytes == 4 ? run_few_queries<float>(*call) : run_few_queries<double>(*call); });
  }
  return guarded([=] { element_bytes == 4 ? run_call<float, Kernel>(*call) : run_call<double, Kernel>(*call); });
}

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT int scores_forward(const Call* call, int bytes) { return run<ScoresForward>(call, bytes); }
EXPORT int scores_backward(const Call* call, int bytes) { return run<ScoresBackward>(call, bytes); }
EXPORT int values_forward(const Call* call, int bytes) { return run<ValuesForward>(call, bytes); }
EXPORT int values_backward(const Call* call, int bytes) { return run<ValuesBackward>(call, bytes); }

EXPORT int dense(const DenseCall* call) {
  if (std::min({call->batch, call->heads, call->queries, call->keys, call->head_dim, call->threads}) < 1) return kInvalid;
  return guarded([=] { run_dense(*call); });
}

EXPORT int step(const StepCall* call) { return call->valid() ? guarded([=] { run_step(*call); }) : kInvalid; }

EXPORT int layer_step(const LayerStepCall* call) {
  return call->step.valid() && call->dim > 0 ? guarded([=] { run_layer_step(*call); }) : kInvalid;
}

EXPORT int block_step(const BlockStepCall* call) { return call->valid() ? guarded([=] { BlockStep(*call).run(); }) : kInvalid; }

EXPORT int attention(const AttentionCall* call) { return call->valid() ? guarded([=] { run_attention(*call); }) : kInvalid; }

EXPORT int window(const WindowCall* call, int bytes) {
  if (!call->valid() || (bytes != 4 && bytes != 8)) return kInvalid;
  return guarded([=] { bytes == 4 ? run_window<float>(*call) : run_window<double>(*call); });
}

EXPORT int points(const PointCall* call, int bytes) {
  if (!call->valid() || (bytes != 4 && bytes != 8)) return kInvalid;
  return guarded([=] { bytes == 4 ? run_points<float>(*call) : run_points<double>(*call); });
}

EXPORT int matmul(const MatmulCall* call) { return call->valid() ? guarded([=] { run_matmul(*call); }) : kInvalid; }

EXPORT int convolution(const ConvolutionCall* call) { return call->valid() ? guarded([=] { run_convolution(*call); }) : kInvalid; }

// These five take float32, or bfloat16 if `bytes` is 2.
EXPORT int norm(const NormCall* call, int bytes) {
  return call->valid() ? guarded([=] { bytes == 2 ? run_norm<BFloat16>(*call) : run_norm<float>(*call); }) : kInvalid;
}

EXPORT int activation(const ActivationCall* call, int bytes) {
  return call->valid() ? guarded([=] { bytes == 2 ? run_activation<BFloat16>(*call) : run_activation<float>(*call); }) : kInvalid;
}

EXPORT int cross_entropy(const CrossEntropyCall* call, int bytes) {
  if (!call->valid()) return kInvalid;
  return guarded([=] { bytes == 2 ? run_cross_entropy<BFloat16>(*call) : run_cross_entropy<float>(*call); });
}

EXPORT int batch_norm(const BatchNormCall* call, int bytes) {
  return call->valid() ? guarded([=] { bytes == 2 ? run_batch_norm<BFloat16>(*call) : run_batch_norm<float>(*call); }) : kInvalid;
}

EXPORT int max_pool(const MaxPoolCall* call, int bytes) {
  return call->valid() ? guarded([=] { bytes == 2 ? run_max_pool<BFloat16>(*call) : run_max_pool<float>(*call); }) : kInvalid;
}

EXPORT int flush_subnormals(int flush) { return flush_on_every_thread(flush); }

// Call it before any kernel. With nulls, or with no call, the kernels start threads of their own.
EXPORT void lend_threads(decltype(OpenMp::parallel) parallel, int (*thread_num)(), int (*num_threads)()) {
  lent_openmp = {parallel, thread_num, num_threads};
}

// On a processor with AMX, this asks Linux for the use of its tiles.
EXPORT int bfloat16_products() { return fastest_products(); }

EXPORT double multiply_adds(Index rounds, Index threads) { return run_multiply_adds(rounds, threads); }

// The declarations of a struct's shared members, or null if no struct has that name.
EXPORT const char* fields(const char* name) {
#define FIELDS_OF(Struct) \
  if (!std::strcmp(name, #Struct)) return Struct::kFields;
  FIELDS_OF(Call) FIELDS_OF(Side) FIELDS_OF(View) FIELDS_OF(PointCall)
  FIELDS_OF(DenseCall) FIELDS_OF(StepCall) FIELDS_OF(LayerStepCall) FIELDS_OF(AttentionCall) FIELDS_OF(WindowCall)
  FIELDS_OF(MatmulCall) FIELDS_OF(Matrices) FIELDS_OF(NormCall) FIELDS_OF(ActivationCall) FIELDS_OF(CrossEntropyCall)
  FIELDS_OF(BlockStepCall) FIELDS_OF(ConvolutionCall) FIELDS_OF(BatchNormCall) FIELDS_OF(MaxPoolCall)
  return nullptr;
}

// The widest instruction set that this processor runs: 0 for the baseline, 1 for AVX2, 2 for AVX-512.
EXPORT int processor_level() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") ? 2 : 1;
#else
  return 0;
#endif
}
