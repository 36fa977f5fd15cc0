/* A back end in scalar C. It serves one format, FP8 with a scale for each row, and multiplies such
 * weights by BF16 or FP8 activations. It works on the caller's thread and in host memory, so it
 * leaves the entry points for streams and memory to qmm. */

#include <qmm/plugin.h>
#include <qmm/version.h>
#include <stdlib.h>

#include "numbers.h"

static const QmmFormat kFormats[] = {QMM_FORMAT_FP8_ROW};
static const QmmFormatPair kPairs[] = {{QMM_FORMAT_DENSE, QMM_FORMAT_FP8_ROW},
                                       {QMM_FORMAT_FP8_ROW, QMM_FORMAT_FP8_ROW}};

typedef struct Backend {
  QmmBackendInfo info;
  float code_values[256];
} Backend;

/* One allocation: N scales, N biases, then N * K codes. */
typedef struct Weights {
  const float* bias;
  const uint8_t* codes;
  float scales[];
} Weights;

static QmmCode OutOfMemory(QmmError* error) {
  return qmmFail(error, QMM_RESOURCE_EXHAUSTED, "out of host memory");
}

static QmmCode Create(const QmmArgs* args, void** handle, QmmError* error) {
  const char* given = qmmFindArg(args, "streams");
  char* end = NULL;
  const long streams = given ? strtol(given, &end, 10) : 1;
  if (streams < 1 || streams > 64 || (end && *end)) {
    return qmmFail(error, QMM_INVALID_ARGUMENT, "streams is \"%s\"; expected 1 to 64", given);
  }
  Backend* backend = malloc(sizeof *backend);
  if (!backend) return OutOfMemory(error);
  backend->info = (QmmBackendInfo){.struct_size = sizeof(QmmBackendInfo),
                                   .device = "scalar C",
                                   .kind = QMM_DEVICE_CPU,
                                   .streams = (int32_t)streams,
                                   .formats = kFormats,
                                   .format_count = 1,
                                   .pairs = kPairs,
                                   .pair_count = 2};
  for (uint32_t code = 0; code < 256; ++code) backend->code_values[code] = Decode(kE4M3, code);
  *handle = backend;
  return QMM_OK;
}

static const QmmBackendInfo* Describe(void* backend) { return &((Backend*)backend)->info; }

/* Also adds what it sees to `stats`. */
static float RowScale(const QmmMatrix* x, int64_t row, const QmmQuantizeOptions* options,
                      QmmQuantizeStats* stats) {
  float amax = 0;
  for (int64_t i = row * x->cols; i < (row + 1) * x->cols; ++i) {
    const float value = Load(x, i);
    if (isfinite(value)) {
      amax = fmaxf(amax, fabsf(value));
    } else {
      ++stats->non_finite_count;
    }
  }
  stats->amax = fmaxf(stats->amax, amax);
  if (options->amax_limit != 0) amax = fminf(amax, options->amax_limit);
  return fmaxf(amax / 448, 1.0f / (448 * 512));
}

static uint8_t Code(const QmmMatrix* x, int64_t index, float scale,
                    const QmmQuantizeOptions* options) {
  const float value = Load(x, index);
  if (!isfinite(value)) return (uint8_t)kE4M3.nan;
  const uint32_t word = options->stochastic ? RandomWord(options->stochastic_seed, index) : 0;
  return (uint8_t)Encode(kE4M3, Clamp(value / scale, 448), options->stochastic ? &word : NULL);
}

static void QuantizeSegment(const QmmQuantizeSegment* segment) {
  const QmmMatrix* x = &segment->input;
  const QmmMatrix* out = &segment->output;
  const int fake = out->format == QMM_FORMAT_DENSE;
  *segment->stats = (QmmQuantizeStats){.global_scale = 1};
  for (int64_t row = 0; row < x->rows; ++row) {
    const float scale = RowScale(x, row, segment->options, segment->stats);
    if (!fake) memcpy((char*)out->scales.data + 4 * row, &scale, 4);
    for (int64_t i = row * x->cols; i < (row + 1) * x->cols; ++i) {
      const uint8_t code = Code(x, i, scale, segment->options);
      if (fake) {
        StoreSaturated(out, i, Decode(kE4M3, code) * scale);
      } else {
        ((uint8_t*)out->values.data)[i] = code;
      }
    }
  }
}

static QmmCode Quantize(void* backend, const QmmQuantizeSegment* const* segments, size_t count,
                        QmmError* error) {
  (void)backend, (void)error;
  for (size_t i = 0; i < count; ++i) QuantizeSegment(segments[i]);
  return QMM_OK;
}

static QmmCode Dequantize(void* backend, const QmmMatrix* in, const QmmMatrix* out,
                          QmmError* error) {
  (void)backend, (void)error;
  const uint8_t* codes = in->values.data;
  for (int64_t i = 0; i < in->rows * in->cols; ++i) {
    StoreSaturated(out, i, Decode(kE4M3, codes[i]) * LoadFloat(in->scales.data, i / in->cols));
  }
  return QMM_OK;
}

static QmmCode PackWeights(void* backend, const QmmWeightsSource* source, void** handle,
                           int64_t* bytes, QmmError* error) {
  (void)backend;
  const int64_t n = source->matrix.rows;
  const int64_t k = source->matrix.cols;
  *bytes = (int64_t)sizeof(Weights) + n * (8 + k);
  Weights* weights = malloc(*bytes);
  if (!weights) return OutOfMemory(error);
  float* bias = weights->scales + n;
  for (int64_t i = 0; i < n; ++i) bias[i] = source->bias ? Load(source->bias, i) : 0;
  memcpy(weights->scales, source->matrix.scales.data, 4 * n);
  weights->bias = bias;
  weights->codes = memcpy(bias + n, source->matrix.values.data, n * k);
  *handle = weights;
  return QMM_OK;
}

static void DestroyWeights(void* backend, void* weights) {
  (void)backend;
  free(weights);
}

/* Writes one row of activations as code values, and returns their scale. */
static float LoadRow(const QmmGemmSegment* segment, int64_t row, float* values) {
  const QmmMatrix* a = &segment->a;
  const int64_t first = row * a->cols;
  if (a->format == QMM_FORMAT_FP8_ROW) {
    const uint8_t* codes = a->values.data;
    for (int64_t k = 0; k < a->cols; ++k) values[k] = Decode(kE4M3, codes[first + k]);
    return LoadFloat(a->scales.data, row);
  }
  if (segment->quantize->format == QMM_FORMAT_DENSE) {
    for (int64_t k = 0; k < a->cols; ++k) {
      values[k] = Decode(kBF16, Encode(kBF16, Load(a, first + k), NULL));
    }
    return 1;
  }
  QmmQuantizeStats unused = {0};
  const float scale = RowScale(a, row, segment->quantize, &unused);
  for (int64_t k = 0; k < a->cols; ++k) {
    values[k] = Decode(kE4M3, Code(a, first + k, scale, segment->quantize));
  }
  return scale;
}

static QmmCode Gemm(void* backend, const QmmGemmBatch* batch, QmmError* error) {
  const float* code_values = ((const Backend*)backend)->code_values;
  const Weights* weights = batch->weights;
  const int64_t depth = batch->segments[0]->a.cols;
  float* a = calloc(depth, sizeof *a);
  if (!a) return OutOfMemory(error);
  for (size_t i = 0; i < batch->segment_count; ++i) {
    const QmmGemmSegment* segment = batch->segments[i];
    const QmmMatrix* out = &segment->output;
    for (int64_t m = 0; m < out->rows; ++m) {
      const float a_scale = LoadRow(segment, m, a);
      for (int64_t n = 0; n < out->cols; ++n) {
        const uint8_t* codes = weights->codes + n * depth;
        double sum = 0;
        for (int64_t k = 0; k < depth; ++k) sum += (double)a[k] * code_values[codes[k]];
        const float bias = segment->bias ? Load(segment->bias, n) : weights->bias[n];
        Store(out, m * out->cols + n, (float)sum * a_scale * weights->scales[n] + bias);
      }
    }
  }
  free(a);
  return QMM_OK;
}

const QmmPluginInfo* qmmGetPluginInfo(void) {
  static const QmmBackendApi backend = {.struct_size = sizeof(QmmBackendApi),
                                        .name = "example",
                                        .create = Create,
                                        .destroy = free,
                                        .describe = Describe,
                                        .quantize = Quantize,
                                        .dequantize = Dequantize,
                                        .pack_weights = PackWeights,
                                        .destroy_weights = DestroyWeights,
                                        .gemm = Gemm};
  static const QmmBackendApi* const backends[] = {&backend};
  static const char* const keys[] = {"streams", NULL};
  static const QmmPluginInfo info = {.struct_size = sizeof(QmmPluginInfo),
                                     .abi_version = QMM_ABI_VERSION,
                                     .name = "example",
                                     .version = "1.0",
                                     .qmm_release = QMM_RELEASE,
                                     .qmm_commit = QMM_COMMIT,
                                     .argument_keys = keys,
                                     .backends = backends,
                                     .backend_count = 1};
  return &info;
}
