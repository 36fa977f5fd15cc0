/* A SwiGLU feed-forward block in one round trip, on whichever back end is active:
 *
 *   y = (silu(x * gate^T) .* (x * up^T)) * down^T
 *
 * The input is x[..., K], and the output has its type. The arguments `gate`, `up` and `down` name
 * resident weights of shapes [H, K], [H, K] and [N, H]. Each product quantizes its activations as
 * its weights' upload asked. */

#include <math.h>
#include <qmm/plugin.h>
#include <qmm/version.h>

enum { kGate, kUp, kDown, kLayerCount };
enum { kMaxRank = 8, kMaxRows = 1 << 24 };

static const char* const kKeys[] = {"gate", "up", "down", NULL};

typedef struct Layer {
  const char* name;
  const QmmWeightsInfo* info;
} Layer;

static QmmCode FindLayers(const QmmOpCall* call, Layer* layers, QmmError* error) {
  for (int i = 0; i < kLayerCount; ++i) {
    layers[i].name = qmmFindArg(call->arguments, kKeys[i]);
    if (!layers[i].name) {
      return qmmFail(error, QMM_INVALID_ARGUMENT, "the argument %s must name weights", kKeys[i]);
    }
    const QmmCode code = call->host->find_weights(call, layers[i].name, &layers[i].info, error);
    if (code != QMM_OK) return code;
  }
  return QMM_OK;
}

static QmmCode Plan(void* op, const QmmOpCall* call, QmmError* error) {
  (void)op;
  if (call->input_count != 1 || call->inputs[0]->rank > kMaxRank) {
    return qmmFail(error, QMM_INVALID_ARGUMENT, "expected one input, of rank 1 to %d", kMaxRank);
  }
  Layer layers[kLayerCount];
  QmmCode code = FindLayers(call, layers, error);
  if (code != QMM_OK) return code;

  const QmmTensor* input = call->inputs[0];
  const QmmMatrix x = qmmAsMatrix(input);
  const int64_t hidden = layers[kGate].info->rows;
  if (layers[kGate].info->cols != x.cols || layers[kUp].info->cols != x.cols ||
      layers[kUp].info->rows != hidden || layers[kDown].info->cols != hidden) {
    return qmmFail(error, QMM_INVALID_ARGUMENT,
                   "expected gate and up of shape [H, %lld], and down of shape [N, H]",
                   (long long)x.cols);
  }
  if (x.rows > kMaxRows) return qmmFail(error, QMM_RESOURCE_EXHAUSTED, "over %d rows", kMaxRows);

  int64_t shape[kMaxRank];
  memcpy(shape, input->shape, input->rank * sizeof *shape);
  shape[input->rank - 1] = layers[kDown].info->rows;
  code = call->host->declare_output(call, input->dtype, input->rank, shape, error);
  if (code != QMM_OK) return code;
  return call->host->reserve_scratch(call, 2 * x.rows * hidden * (int64_t)sizeof(float), error);
}

static QmmCode Multiply(const QmmOpCall* call, QmmMatrix a, Layer layer, QmmMatrix output,
                        QmmError* error) {
  const QmmGemmSegment segment = {.struct_size = sizeof(QmmGemmSegment),
                                  .a = a,
                                  .quantize = layer.info->activations,
                                  .output = output};
  return call->host->gemm(call, layer.name, &segment, error);
}

static QmmCode Run(void* op, const QmmOpCall* call, QmmError* error) {
  (void)op;
  Layer layers[kLayerCount];
  QmmCode code = FindLayers(call, layers, error);
  const QmmMatrix x = qmmAsMatrix(call->inputs[0]);
  if (code != QMM_OK || x.rows == 0) return code;

  const QmmMatrix gate = {.dtype = QMM_DTYPE_F32,
                          .rows = x.rows,
                          .cols = layers[kGate].info->rows,
                          .values = call->scratch};
  const int64_t count = gate.rows * gate.cols;
  float* values = call->scratch.data;
  QmmMatrix up = gate;
  up.values.data = values + count;

  code = Multiply(call, x, layers[kGate], gate, error);
  if (code == QMM_OK) code = Multiply(call, x, layers[kUp], up, error);
  if (code != QMM_OK) return code;
  for (int64_t i = 0; i < count; ++i) values[i] *= values[count + i] / (1 + expf(-values[i]));
  return Multiply(call, gate, layers[kDown], qmmAsMatrix(call->outputs[0]), error);
}

const QmmPluginInfo* qmmGetPluginInfo(void) {
  static const QmmOpApi op = {.struct_size = sizeof(QmmOpApi),
                              .name = "swiglu",
                              .argument_keys = kKeys,
                              .plan = Plan,
                              .run = Run};
  static const QmmOpApi* const ops[] = {&op};
  static const QmmPluginInfo info = {.struct_size = sizeof(QmmPluginInfo),
                                     .abi_version = QMM_ABI_VERSION,
                                     .name = "swiglu",
                                     .version = "1.0",
                                     .qmm_release = QMM_RELEASE,
                                     .qmm_commit = QMM_COMMIT,
                                     .ops = ops,
                                     .op_count = 1};
  return &info;
}
