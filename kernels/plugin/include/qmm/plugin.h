/* The C ABI between qmm and its plugins: shared libraries that hold back ends, custom operations
 * or both. This header is C99. A plugin exports qmmGetPluginInfo and links nothing of qmm's.
 *
 * Growth. A struct that starts with `struct_size` only ever gains fields at its end, and crosses
 * the ABI by pointer. Whoever fills one zeroes it first and sets struct_size to its sizeof; the
 * reader takes fields past that size as zero. A new field starts at the old sizeof, never in its
 * padding. Every other struct is frozen. Enumerations gain values too, so an operation must refuse
 * an element type that it does not know.
 *
 * Errors. A call returns a QmmCode, and on failure writes a message into the caller's QmmError.
 * No exception or longjmp may leave a call. As a last resort, qmm takes a C++ exception from a call
 * that has a QmmError for a failure; from any other call, it ends the process.
 *
 * Lifetimes. A plugin is never unloaded, and all that QmmPluginInfo points to must be static. A
 * pointer passed to a call is valid only during that call, unless its comment says otherwise. */
#ifndef QMM_PLUGIN_H_
#define QMM_PLUGIN_H_

/* NOLINTBEGIN(modernize-use-nullptr): this is C. */

#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Changes only when a plugin built against an older header could no longer work. */
#define QMM_ABI_VERSION 1

/* ---- Errors and arguments ---- */

/* A gRPC status code, which reaches the client. These are the useful ones. */
typedef int32_t QmmCode;
enum {
  QMM_OK = 0,
  QMM_CANCELLED = 1,
  QMM_INVALID_ARGUMENT = 3,
  QMM_DEADLINE_EXCEEDED = 4,
  QMM_NOT_FOUND = 5,
  QMM_RESOURCE_EXHAUSTED = 8, /* this call failed, and the next may work */
  QMM_FAILED_PRECONDITION = 9,
  QMM_UNIMPLEMENTED = 12,
  QMM_INTERNAL = 13,
  QMM_UNAVAILABLE = 14, /* there is no such device here */
  QMM_DATA_LOSS = 15    /* the device is lost for good, so the server stops */
};

typedef struct QmmError {
  char* message;   /* the caller's buffer, for a terminated UTF-8 string */
  size_t capacity; /* in bytes, and at least 1024 */
} QmmError;

/* Writes a message as printf would, and returns `code`. */
__attribute__((format(printf, 3, 4))) static inline QmmCode qmmFail(QmmError* error, QmmCode code,
                                                                    const char* format, ...) {
  va_list values;
  va_start(values, format);
  (void)vsnprintf(error->message, error->capacity, format, values);
  va_end(values);
  return code;
}

typedef struct QmmArgs {
  size_t count;
  const char* const* keys; /* each at most once */
  const char* const* values;
} QmmArgs;

/* The value given for `key`, or null. */
static inline const char* qmmFindArg(const QmmArgs* args, const char* key) {
  for (size_t i = 0; i < args->count; ++i) {
    if (strcmp(args->keys[i], key) == 0) return args->values[i];
  }
  return NULL;
}

/* ---- Matrices ---- */

typedef uint32_t QmmDType;
enum { QMM_DTYPE_F32 = 1, QMM_DTYPE_F16 = 2, QMM_DTYPE_BF16 = 3 };

typedef uint32_t QmmFormat;
enum {
  QMM_FORMAT_DENSE = 0,       /* not quantized */
  QMM_FORMAT_FP8_TENSOR = 1,  /* E4M3; one f32 scale */
  QMM_FORMAT_FP8_ROW = 2,     /* E4M3; an f32 scale per row */
  QMM_FORMAT_FP8_1X128 = 3,   /* E4M3; an f32 scale per 128 columns of a row */
  QMM_FORMAT_FP8_128X128 = 4, /* E4M3; an f32 scale per 128x128 block */
  QMM_FORMAT_MXFP8 = 5,       /* E4M3; an E8M0 scale per 32 columns */
  QMM_FORMAT_MXFP4 = 6,       /* E2M1; an E8M0 scale per 32 columns */
  QMM_FORMAT_NVFP4 = 7,       /* E2M1; an E4M3 scale per 16 columns, and a global scale */
  QMM_FORMAT_NVFP4_16X16 = 8  /* E2M1; an E4M3 scale per 16x16 block, and a global scale */
};

typedef uint32_t QmmMemory;
enum {
  QMM_MEMORY_HOST = 0,   /* any host memory */
  QMM_MEMORY_PINNED = 1, /* host memory that the back end allocated or pinned */
  QMM_MEMORY_DEVICE = 2  /* device memory that the back end allocated */
};

/* Bytes at any alignment. */
typedef struct QmmBuffer {
  void* data;
  QmmMemory memory;
} QmmBuffer;

/* Row-major and unpadded. FP4 codes have the even column in the low nibble and start each row on a
 * byte; the spare nibble of an odd row is written as zero and ignored when read. */
typedef struct QmmMatrix {
  QmmFormat format;
  QmmDType dtype; /* when dense */
  int64_t rows;
  int64_t cols;
  QmmBuffer values; /* elements or codes */
  QmmBuffer scales;
  float global_scale; /* NVFP4 only; after a quantize call, copy it from the stats */
} QmmMatrix;

typedef uint32_t QmmMxScaleRule;
enum { QMM_MX_SCALE_FLOOR = 1, QMM_MX_SCALE_RCEIL = 2, QMM_MX_SCALE_EVEN = 3 };

/* Zero means that an option is not given. */
typedef struct QmmQuantizeOptions {
  size_t struct_size;
  QmmFormat format;
  QmmMxScaleRule mx_scale_rule; /* FLOOR when not given */
  float static_scale;           /* FP8_TENSOR's scale or NVFP4's global scale */
  float amax_limit;             /* caps the magnitude that an f32 scale is computed from */
  uint32_t stochastic;          /* 1 to round with Philox4x32-10, not to nearest even */
  uint64_t stochastic_seed;
} QmmQuantizeOptions;

typedef struct QmmQuantizeStats {
  float amax;         /* the largest finite magnitude */
  float global_scale; /* NVFP4's, given or computed; 1 for other formats */
  uint64_t non_finite_count;
} QmmQuantizeStats;

/* One request's share of a Quantize batch. */
typedef struct QmmQuantizeSegment {
  size_t struct_size;
  QmmMatrix input; /* dense */
  const QmmQuantizeOptions* options;
  /* Of the input's shape. Quantized, in the options' format; or dense, in the input's type, for
   * fake quantization. Its global_scale is not read. */
  QmmMatrix output;
  QmmQuantizeStats* stats; /* host memory that lasts as long as the buffers; never null */
} QmmQuantizeSegment;

/* One request's share of a ScaledGemm batch: output[M, N] = a[M, K] * weights[N, K]^T + bias. */
typedef struct QmmGemmSegment {
  size_t struct_size;
  QmmMatrix a;
  /* Applied to a dense `a`, which QMM_FORMAT_DENSE rounds to BF16. Never null. */
  const QmmQuantizeOptions* quantize;
  const QmmMatrix* bias; /* dense, [1, N], or null; always null if the weights have their own */
  QmmMatrix output;      /* dense */
} QmmGemmSegment;

/* ---- Back ends ---- */

typedef struct QmmGemmBatch {
  size_t struct_size;
  const void* weights;                   /* from pack_weights */
  const QmmGemmSegment* const* segments; /* all with activations of one format */
  size_t segment_count;                  /* at least 1 */
  /* 1 promises that the stream's previous call was a gemm whose segments had the same `a` and
   * `quantize`, so that quantizing them again may be skipped. */
  uint32_t same_activations;
} QmmGemmBatch;

typedef struct QmmWeightsSource {
  size_t struct_size;
  /* Quantized, [N, K], not in device memory; no NaN, and no negative or infinite scale. */
  QmmMatrix matrix;
  const QmmMatrix* bias; /* dense, [1, N], not in device memory; or null */
  uint32_t transient;    /* 1 if for one call, so better taken from a pool than allocated */
} QmmWeightsSource;

typedef struct QmmFormatPair {
  QmmFormat activations; /* QMM_FORMAT_DENSE for BF16 */
  QmmFormat weights;
} QmmFormatPair;

typedef uint32_t QmmActivation;
enum {
  QMM_ACTIVATION_SILU = 1, /* v * sigmoid(alpha * v) */
  QMM_ACTIVATION_GELU = 2,
  QMM_ACTIVATION_GELU_TANH = 3,
  QMM_ACTIVATION_RELU = 4,
  QMM_ACTIVATION_RELU_SQUARED = 5
};

/* Where a layer keeps its gate's rows. */
typedef uint32_t QmmGatePacking;
enum {
  QMM_GATE_SEPARATE = 0,    /* in a matrix of their own */
  QMM_GATE_HALVES = 1,      /* in the first half of the up matrix */
  QMM_GATE_INTERLEAVED = 2, /* in the even rows of the up matrix */
  QMM_GATE_NONE = 3         /* the layer has no gate */
};

typedef struct QmmExpertMatrix {
  const void* weights; /* from pack_weights; they outlive the layer */
  /* How its input rows are quantized, each row by itself. Never null. */
  const QmmQuantizeOptions* activations;
} QmmExpertMatrix;

typedef struct QmmExpert {
  QmmExpertMatrix gate; /* [I, H]; its weights are null unless the packing is QMM_GATE_SEPARATE */
  QmmExpertMatrix up;   /* [I, H], or [2I, H] with the gate's rows */
  QmmExpertMatrix down; /* [O, I] */
} QmmExpert;

/* A feed-forward layer, in which an expert's result is down(hidden), with
 *   hidden = activation(min(gate(x), limit)) * (clamp(up(x), -limit, limit) + up_offset)
 * or, with no gate, activation(up(x)). The experts agree in everything but their values, their
 * biases and their activations' static scales. An expert's gate and up have the same `activations`.
 * prepare_layer must answer QMM_UNIMPLEMENTED to an activation or packing that it does not know. */
typedef struct QmmLayerSource {
  size_t struct_size;
  QmmActivation activation;
  QmmGatePacking gate_packing;
  float alpha;
  float limit; /* infinity for none */
  float up_offset;
  uint32_t weight_inputs; /* 1 if routing weights multiply an expert's input, not its output */
  int64_t input_cols;     /* H */
  int64_t hidden_cols;    /* I */
  int64_t output_cols;    /* O */
  QmmFormatPair up_pair;  /* the gate's too */
  QmmFormatPair down_pair;
  uint32_t routed;      /* 0 for a dense layer: it has one expert, and its calls have no routing */
  int64_t first_expert; /* the id that chooses experts[0] */
  const QmmExpert* experts;
  size_t expert_count; /* 1 to 4096 */
} QmmLayerSource;

/* One request's share of a FeedForward batch. */
typedef struct QmmFeedForwardSegment {
  size_t struct_size;
  QmmMatrix input; /* dense, [M, H] */
  /* The next three are the routing, which a dense layer must not read. An id outside the layer adds
   * nothing. A client may change its ids during the call, so check each id after loading it. */
  QmmBuffer expert_ids;      /* [M, top_k] signed integers */
  uint32_t id_bytes;         /* 4 or 8 */
  QmmMatrix routing_weights; /* dense, [M, top_k], where top_k is 1 to 64 */
  QmmMatrix output;          /* dense, [M, O] */
} QmmFeedForwardSegment;

typedef struct QmmFeedForwardBatch {
  size_t struct_size;
  const void* layer;                            /* from prepare_layer */
  const QmmFeedForwardSegment* const* segments; /* all of one top_k */
  size_t segment_count;                         /* at least 1 */
} QmmFeedForwardBatch;

/* A copy of one-byte block scales between row-major order and the 128x4 swizzle of vLLM and cuBLAS,
 * whose padding is written as zeros and never read. */
typedef struct QmmScaleReordering {
  size_t struct_size;
  QmmBuffer to;
  QmmBuffer from;
  int64_t rows; /* of scales, without the padding */
  int64_t cols;
  uint32_t to_swizzled; /* 1 if `to` is the swizzled buffer, and 0 if `from` is */
} QmmScaleReordering;

typedef uint32_t QmmDeviceKind;
enum { QMM_DEVICE_CPU = 0, QMM_DEVICE_CUDA = 1, QMM_DEVICE_HIP = 2, QMM_DEVICE_OTHER = 3 };

typedef struct QmmBackendInfo {
  size_t struct_size;
  const char* device;       /* a name for people */
  QmmDeviceKind kind;       /* a CPU back end never sees device memory */
  int32_t ordinal;          /* among the devices of its kind */
  int32_t streams;          /* how many are worth running at once; a hint, and 0 means 1 */
  const QmmFormat* formats; /* served by quantize and dequantize */
  size_t format_count;
  const QmmFormatPair* pairs; /* served by gemm, which quantizes dense activations itself */
  size_t pair_count;
} QmmBackendInfo;

/* A back end. Entry points may be null unless marked as required.
 *
 * qmm validates first: a back end sees only what it serves, valid options, matching shapes of 1 to
 * 2^30 rows and columns, and outputs that overlap nothing. A client may change the bytes of its
 * input during a call, which may spoil that segment's result and nothing else.
 *
 * Calls on a `backend` come from any thread, at once. Calls on one `stream` come one at a time and
 * take effect in order. They may return before their work is done, because buffers, weights and
 * stats stay until `synchronize` returns; it is called even after a failure. A call reads what an
 * earlier one writes, with no `synchronize` between them, only in device memory. A segment's result
 * must not depend on the other segments. */
typedef struct QmmBackendApi {
  size_t struct_size;
  const char* name; /* for --backend: 1 to 64 letters, digits, '_' and '-' */

  /* Takes the plugin's arguments. Without it, `backend` is null in every call. */
  QmmCode (*create)(const QmmArgs* args, void** backend, QmmError* error);
  /* Called after the back end's streams, weights and memory are gone. */
  void (*destroy)(void* backend);
  /* Required. Called once, and its answer copied. */
  const QmmBackendInfo* (*describe)(void* backend);
  /* Room for weights. Without it, the host memory available to the process is reported. */
  QmmCode (*free_bytes)(void* backend, int64_t* bytes, QmmError* error);

  /* Pinned or device memory, aligned to 256 bytes. Both are required unless the kind is CPU. */
  QmmCode (*allocate)(void* backend, QmmMemory memory, int64_t bytes, void** data, QmmError* error);
  void (*deallocate)(void* backend, QmmBuffer buffer);
  /* Makes whole pages of the caller's memory pinned, until `unpin`. */
  QmmCode (*pin)(void* backend, void* data, int64_t bytes, QmmError* error);
  void (*unpin)(void* backend, void* data);
  /* Writes an IPC handle to a whole device allocation. `*handle_bytes` is the room on entry. */
  QmmCode (*export_device_memory)(void* backend, void* data, void* handle, size_t* handle_bytes,
                                  QmmError* error);

  /* Without it, `stream` is `backend` in every call, from several threads at once. */
  QmmCode (*create_stream)(void* backend, void** stream, QmmError* error);
  void (*destroy_stream)(void* stream);
  /* The cudaStream_t or hipStream_t behind a stream. */
  void* (*native_stream)(void* stream);
  /* Without it, every call must finish its work before it returns. */
  QmmCode (*synchronize)(void* stream, QmmError* error);
  /* Required unless the kind is CPU. */
  QmmCode (*copy)(void* stream, QmmBuffer to, QmmBuffer from, int64_t bytes, QmmError* error);

  /* Both are required if there are `formats`. The segments share a format, and either all or none
   * of them are fake. */
  QmmCode (*quantize)(void* stream, const QmmQuantizeSegment* const* segments, size_t segment_count,
                      QmmError* error);
  QmmCode (*dequantize)(void* stream, const QmmMatrix* input, const QmmMatrix* output,
                        QmmError* error);

  /* All three are required if there are `pairs`. pack_weights is done with the source when it
   * returns. The weights are then read by any of the back end's streams, at once, and destroyed on
   * any thread after those have synchronized. `*device_bytes` is what they count against the
   * server's limit; on entry it is the size of the source's codes and scales. */
  QmmCode (*pack_weights)(void* stream, const QmmWeightsSource* source, void** weights,
                          int64_t* device_bytes, QmmError* error);
  void (*destroy_weights)(void* backend, void* weights);
  QmmCode (*gemm)(void* stream, const QmmGemmBatch* batch, QmmError* error);

  /* All three or none. Without them, or for a layer to which prepare_layer answers
   * QMM_UNIMPLEMENTED, qmm routes on the host and calls `gemm` for each expert. prepare_layer is
   * done with the source when it returns. A layer is shared and destroyed as weights are. */
  QmmCode (*prepare_layer)(void* stream, const QmmLayerSource* source, void** layer,
                           QmmError* error);
  void (*destroy_layer)(void* backend, void* layer);
  QmmCode (*feed_forward)(void* stream, const QmmFeedForwardBatch* batch, QmmError* error);

  /* Without it, or when it answers QMM_UNIMPLEMENTED, qmm reorders the scales in host memory. */
  QmmCode (*reorder_scales)(void* stream, const QmmScaleReordering* reordering, QmmError* error);

  /* The working memory that the back end keeps from call to call, for the metrics. Called from any
   * thread, and must not wait for the device. */
  int64_t (*scratch_bytes)(void* backend);
} QmmBackendApi;

/* ---- Custom operations ---- */

/* Dense and row-major, of rank 1 or more. It may have no elements. */
typedef struct QmmTensor {
  size_t struct_size;
  QmmDType dtype;
  uint32_t rank;
  const int64_t* shape;
  QmmBuffer values;
} QmmTensor;

/* A view in which every dimension but the last counts as rows. */
static inline QmmMatrix qmmAsMatrix(const QmmTensor* tensor) {
  QmmMatrix matrix = {QMM_FORMAT_DENSE, tensor->dtype, 1, 0, tensor->values, {NULL, 0}, 1.0f};
  for (uint32_t i = 0; i + 1 < tensor->rank; ++i) matrix.rows *= tensor->shape[i];
  matrix.cols = tensor->shape[tensor->rank - 1];
  return matrix;
}

typedef struct QmmWeightsInfo {
  size_t struct_size;
  QmmFormat format;
  uint32_t has_bias;
  int64_t rows;                          /* N */
  int64_t cols;                          /* K */
  const QmmQuantizeOptions* activations; /* as given at upload; never null */
} QmmWeightsInfo;

typedef struct QmmHostApi QmmHostApi;

/* One RunOp request. `plan` and `run` get separate calls, maybe on different threads, and `run`
 * may never follow, so nothing can be kept between them. A client may change the bytes of an input
 * at any time, and may send a request again. */
typedef struct QmmOpCall {
  size_t struct_size;
  const QmmHostApi* host;
  void* host_state; /* the host's own */
  const QmmArgs* arguments;
  const QmmTensor* const* inputs; /* read-only, and without their values in `plan` */
  size_t input_count;
  /* The rest is zero in `plan`. */
  const QmmTensor* const* outputs; /* as declared, and not cleared: write every byte */
  size_t output_count;
  QmmBuffer scratch; /* as reserved, in host memory; aligned to 16 bytes and not cleared */
  QmmDeviceKind device_kind;
  int32_t device_ordinal;
  /* Or null. qmm waits for the work that `run` queues there, after `run`. Wait for it yourself
   * before passing host memory that it writes to a QmmHostApi call. */
  void* native_stream;
} QmmOpCall;

/* What qmm does for an operation, on the thread of `plan` or `run` and before that returns. Each
 * call checks its arguments, and its results are in place when it returns. An operation passes a
 * failure on by returning its code: the message is already in `error`. */
struct QmmHostApi {
  size_t struct_size;

  /* A name means the same weights for the whole request. `*info` lasts until the caller returns. */
  QmmCode (*find_weights)(const QmmOpCall* call, const char* name, const QmmWeightsInfo** info,
                          QmmError* error);

  /* In `plan` only. Outputs and scratch count against the server's limits. Reservations add up to
   * one block. */
  QmmCode (*declare_output)(const QmmOpCall* call, QmmDType dtype, uint32_t rank,
                            const int64_t* shape, QmmError* error);
  QmmCode (*reserve_scratch)(const QmmOpCall* call, int64_t bytes, QmmError* error);

  /* In `run` only. Each of these fails once the request is cancelled or past its deadline; long
   * work of the operation's own should call check_live from time to time. */
  QmmCode (*check_live)(const QmmOpCall* call, QmmError* error);
  QmmCode (*quantize)(const QmmOpCall* call, const QmmQuantizeSegment* segment, QmmError* error);
  QmmCode (*dequantize)(const QmmOpCall* call, const QmmMatrix* input, const QmmMatrix* output,
                        QmmError* error);
  QmmCode (*gemm)(const QmmOpCall* call, const char* weights, const QmmGemmSegment* segment,
                  QmmError* error);
};

/* A custom operation. `plan` and `run` are required, and are called from many threads at once. */
typedef struct QmmOpApi {
  size_t struct_size;
  const char* name; /* for RunOp: 1 to 64 letters, digits, '_', '-' and '.' */
  /* The request arguments that it takes, ending in null; or null. qmm refuses any other. */
  const char* const* argument_keys;
  /* 1 if inputs and outputs may be in device memory. Otherwise qmm refuses such a request. */
  uint32_t takes_device_memory;

  /* Called once, at start-up, with the plugin's arguments. Without it, `op` is null. */
  QmmCode (*create)(const QmmArgs* args, void** op, QmmError* error);
  void (*destroy)(void* op);

  /* Checks a request's shapes and arguments, and declares its outputs. It must be quick. */
  QmmCode (*plan)(void* op, const QmmOpCall* call, QmmError* error);
  /* Computes the outputs of a request that `plan` accepted. */
  QmmCode (*run)(void* op, const QmmOpCall* call, QmmError* error);
} QmmOpApi;

/* ---- The entry point ---- */

typedef struct QmmPluginInfo {
  size_t struct_size;
  uint32_t abi_version;    /* QMM_ABI_VERSION */
  const char* name;        /* for --plugin_arg: 1 to 64 letters, digits, '_' and '-' */
  const char* version;     /* the plugin's own */
  const char* qmm_release; /* QMM_RELEASE, from <qmm/version.h> */
  const char* qmm_commit;  /* QMM_COMMIT, likewise */
  /* The keys of the arguments that it takes, ending in null; or null. qmm refuses any other. */
  const char* const* argument_keys;
  const QmmBackendApi* const* backends;
  size_t backend_count;
  const QmmOpApi* const* ops;
  size_t op_count;
} QmmPluginInfo;

/* The one symbol that a plugin exports. It touches no device: `create` does that. */
__attribute__((visibility("default"))) const QmmPluginInfo* qmmGetPluginInfo(void);

#ifdef __cplusplus
}
#endif

/* NOLINTEND(modernize-use-nullptr) */

#include "qmm/plugin_layout.h"

#endif /* QMM_PLUGIN_H_ */
