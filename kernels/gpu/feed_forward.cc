#include "kernels/gpu/feed_forward.h"

#include <algorithm>

#include "kernels/base/status_macros.h"

namespace qmm::gpu {
namespace {

// A pass's scratch memory and its number of choices stay within these.
constexpr int64_t kPassBytes = int64_t{480} << 20;
constexpr int64_t kPassChoices = int64_t{1} << 17;
// A segment is cut only at multiples of this many tokens, which keeps its rows aligned.
constexpr int64_t kTokenGranule = 8;

// Whether a token's input is staged once for each of its choices, rather than once for all.
bool StagesChoices(const DeviceLayer& layer) {
  return layer.routed && (layer.formula.weight_inputs || layer.up.static_scales != nullptr);
}

int64_t HiddenRowBytes(const DeviceLayer& layer) {
  return RoundUp(layer.down.shape.k, kStepK) * SizeOf(DType::kBF16);
}

int64_t ProductsRowBytes(const DeviceLayer& layer) {
  return layer.up.matrices * layer.up.shape.n * SizeOf(DType::kF32);
}

GemmShape WithRows(GemmShape shape, int64_t rows) {
  shape.m = rows;
  return shape;
}

}  // namespace

absl::Status FeedForwardRunner::Run(const FeedForwardBatch& batch) {
  const auto& layer = *static_cast<const DeviceLayer*>(batch.layer);
  // As in a plain GEMM, small requests of a dense layer may have an order of sums of their own.
  const int decode_rows = layer.routed ? 0
                                       : std::max(architecture_.DecodeRows(layer.up.shape.pair),
                                                  architecture_.DecodeRows(layer.down.shape.pair));
  tokens_.count = tokens_.span_count = 0;
  tokens_.top_k = layer.routed ? static_cast<int>(batch.segments.front().routing_weights.cols) : 1;
  for (const bool decode : {true, false}) {
    for (const FeedForwardSegment& segment : batch.segments) {
      if ((segment.input.rows <= decode_rows) != decode) continue;
      QMM_RETURN_IF_ERROR(Add(layer, segment, decode));
    }
    if (tokens_.count > 0) QMM_RETURN_IF_ERROR(RunPass(layer, decode));
  }
  return absl::OkStatus();
}

StagedLayout FeedForwardRunner::LayoutOf(const LayerProduct& product) const {
  const GemmShape& shape = product.shape;
  return {shape.pair.activations, architecture_.WidensActivations(shape), shape.k};
}

bool FeedForwardRunner::FusesActivation(const DeviceLayer& layer) const {
  return layer.routed &&
         architecture_.FusesActivation(layer.formula.gate_packing, layer.down.shape.k);
}

int64_t FeedForwardRunner::TokensPerPass(const DeviceLayer& layer) const {
  const StagedLayout input = LayoutOf(layer.up);
  const StagedLayout hidden = LayoutOf(layer.down);
  const int64_t per_choice =
      (FusesActivation(layer) ? HiddenRowBytes(layer) : ProductsRowBytes(layer)) +
      hidden.row_bytes + hidden.scale_bytes +
      (layer.routed ? layer.down.shape.n * SizeOf(DType::kBF16) : 0);
  const int64_t per_token =
      (input.row_bytes + input.scale_bytes) * (StagesChoices(layer) ? tokens_.top_k : 1) +
      per_choice * tokens_.top_k;
  const int64_t tokens = std::min(kPassBytes / per_token, kPassChoices / tokens_.top_k);
  return std::max<int64_t>(tokens / kTokenGranule, 1) * kTokenGranule;
}

absl::Status FeedForwardRunner::Add(const DeviceLayer& layer, const FeedForwardSegment& segment,
                                    bool decode) {
  const int64_t rows = segment.input.rows;
  const int64_t id_row_bytes = int64_t{tokens_.top_k} * segment.id_bytes;
  QMM_ASSIGN_OR_RETURN(const Matrix input, workspace_.Input(segment.input));
  QMM_ASSIGN_OR_RETURN(const Matrix output, workspace_.Output(segment.output));
  Matrix weights;
  Buffer ids;
  if (layer.routed) {
    QMM_ASSIGN_OR_RETURN(weights, workspace_.Input(segment.routing_weights));
    QMM_ASSIGN_OR_RETURN(ids, workspace_.Input(segment.expert_ids, rows * id_row_bytes));
  }

  const int64_t limit = TokensPerPass(layer);
  for (int64_t row = 0; row < rows;) {
    const int64_t room = limit - tokens_.count;
    const int64_t count = rows - row <= room ? rows - row : room / kTokenGranule * kTokenGranule;
    if (count == 0 || tokens_.span_count == kMaxSegments) {
      QMM_RETURN_IF_ERROR(RunPass(layer, decode));
      continue;
    }
    const auto at = [row](Buffer buffer, int64_t row_bytes) {
      return buffer.data != nullptr ? static_cast<char*>(buffer.data) + row * row_bytes : nullptr;
    };
    Matrix share = output;
    share.rows = count;
    share.values.data = at(output.values, output.row_bytes());
    outputs_.resize(tokens_.span_count);
    outputs_.push_back({share});
    tokens_.spans[tokens_.span_count++] = {
        .input = at(input.values, input.row_bytes()),
        .expert_ids = at(ids, id_row_bytes),
        .routing_weights = at(weights.values, weights.row_bytes()),
        .output = share.values.data,
        .first_choice = tokens_.count * tokens_.top_k,
        .input_dtype = input.dtype,
        .weights_dtype = weights.dtype,
        .output_dtype = output.dtype,
        .id_bytes = segment.id_bytes};
    tokens_.count += static_cast<int>(count);
    row += count;
  }
  return absl::OkStatus();
}

absl::Status FeedForwardRunner::RunPass(const DeviceLayer& layer, bool decode) {
  workspace_.pass_scratch().Rewind();
  QMM_RETURN_IF_ERROR(layer.routed ? RunRouted(layer) : RunDense(layer, decode));
  tokens_.count = tokens_.span_count = 0;
  return absl::OkStatus();
}

absl::StatusOr<FeedForwardRunner::Staged> FeedForwardRunner::TakeStaged(const LayerProduct& product,
                                                                        int rows) {
  const StagedLayout layout = LayoutOf(product);
  QuantizeJob job = QuantizeJobOf(product.scheme);
  job.tiling = {rows, static_cast<int32_t>(product.shape.k)};
  QMM_ASSIGN_OR_RETURN(job.output, workspace_.pass_scratch().Take(rows * layout.row_bytes));
  QMM_ASSIGN_OR_RETURN(job.scales, workspace_.pass_scratch().Take(rows * layout.scale_bytes));
  return Staged{{layout.format, layout.form, job, nullptr, nullptr, product.static_scales},
                layout.Operand(job.output, job.scales)};
}

absl::Status FeedForwardRunner::RunRouted(const DeviceLayer& layer) {
  const NativeStream stream = workspace_.stream();
  Arena& scratch = workspace_.pass_scratch();
  const int rows = tokens_.count * tokens_.top_k;
  const int tile_rows =
      architecture_.GroupTileRows(layer.up.shape.pair, layer.down.shape.pair, rows, layer.experts);
  // An expert has at most one tile that is not full.
  const int in_use = std::min(rows, layer.experts);
  const int max_tiles = in_use + (rows - in_use) / tile_rows;

  RouteParams route = {.first_expert = layer.first_expert,
                       .experts = layer.experts,
                       .tile_rows = tile_rows,
                       .choices_per_source_row = StagesChoices(layer) ? 1 : tokens_.top_k,
                       .tokens = tokens_};
  QMM_ASSIGN_OR_RETURN(route.choices, scratch.Take<Choice>(rows));
  QMM_ASSIGN_OR_RETURN(route.source_rows, scratch.Take<int32_t>(rows));
  QMM_ASSIGN_OR_RETURN(route.tiles, scratch.Take<RowTile>(max_tiles));
  QMM_ASSIGN_OR_RETURN(route.tile_count, scratch.Take<int32_t>(1));
  QMM_ASSIGN_OR_RETURN(route.row_count, scratch.Take<int32_t>(1));
  QMM_ASSIGN_OR_RETURN(route.histograms,
                       scratch.Take<uint32_t>(CeilDiv(rows, kRouteBlockChoices) * layer.experts));
  QMM_RETURN_IF_ERROR(LaunchRoute(stream, route));
  const auto grouped = [&](const LayerProduct& product, const Activations& a) {
    return GroupedGemmCall{.shape = WithRows(product.shape, rows),
                           .a = a,
                           .weights = product.weights,
                           .matrices = product.matrices,
                           .tiles = route.tiles,
                           .tile_count = route.tile_count,
                           .max_tiles = max_tiles,
                           .tile_rows = tile_rows};
  };

  QMM_ASSIGN_OR_RETURN(Staged inputs, TakeStaged(layer.up, rows / route.choices_per_source_row));
  if (StagesChoices(layer)) inputs.rows.choices = route.choices;
  QMM_RETURN_IF_ERROR(
      LaunchStageInputs(stream, {inputs.rows, layer.formula.weight_inputs, tokens_}));

  const bool fused = FusesActivation(layer);
  GroupedGemmCall up = grouped(layer.up, inputs.operand);
  up.source_rows = route.source_rows;
  up.output_dtype = fused ? DType::kBF16 : DType::kF32;
  if (fused) up.activation = layer.formula;
  QMM_ASSIGN_OR_RETURN(
      up.output, scratch.Take(rows * (fused ? HiddenRowBytes(layer) : ProductsRowBytes(layer))));
  QMM_RETURN_IF_ERROR(architecture_.GroupedGemm(stream, device_, up));

  // Fused hidden rows are the down product's operand already, unless that is quantized.
  GroupedGemmCall down = grouped(layer.down, {.values = up.output});
  if (!fused || layer.down.shape.pair.activations != Format::kDense) {
    QMM_ASSIGN_OR_RETURN(Staged hidden, TakeStaged(layer.down, rows));
    if (layer.down.static_scales != nullptr) {
      hidden.rows.choices = route.choices;
    } else {
      hidden.rows.row_count = route.row_count;
    }
    QMM_RETURN_IF_ERROR(
        LaunchStageHidden(stream, {hidden.rows, up.output, rows, fused, layer.formula}));
    down.a = hidden.operand;
  }
  QMM_ASSIGN_OR_RETURN(down.output, scratch.Take<uint16_t>(rows * down.shape.n));
  QMM_RETURN_IF_ERROR(architecture_.GroupedGemm(stream, device_, down));

  return LaunchCombine(stream, {down.output, static_cast<int>(down.shape.n),
                                !layer.formula.weight_inputs, route.choices, tokens_});
}

absl::Status FeedForwardRunner::RunDense(const DeviceLayer& layer, bool decode) {
  const NativeStream stream = workspace_.stream();
  Arena& scratch = workspace_.pass_scratch();
  const int rows = tokens_.count;
  const auto call = [&](const LayerProduct& product, int matrix, const Activations& a) {
    return GemmCall{.shape = WithRows(product.shape, rows),
                    .decode = decode && architecture_.DecodeRows(product.shape.pair) > 0,
                    .a = a,
                    .weights = product.first_expert[matrix],
                    .output_dtype = DType::kF32};
  };

  QMM_ASSIGN_OR_RETURN(const Staged inputs, TakeStaged(layer.up, rows));
  QMM_ASSIGN_OR_RETURN(const Staged hidden, TakeStaged(layer.down, rows));
  const int up_row = static_cast<int>(RoundUp(rows, 4));  // aligns the second product
  QMM_ASSIGN_OR_RETURN(char* const products, scratch.Take(up_row * ProductsRowBytes(layer)));
  GemmCall down = call(layer.down, 0, hidden.operand);
  QMM_RETURN_IF_ERROR(rows_.PlaceOutputs(outputs_, scratch, down));

  QMM_RETURN_IF_ERROR(LaunchStageInputs(stream, {inputs.rows, false, tokens_}));
  for (int matrix = 0; matrix < layer.up.matrices; ++matrix) {
    GemmCall up = call(layer.up, matrix, inputs.operand);
    up.output = products + up.shape.n * sizeof(float) * up_row * matrix;
    QMM_RETURN_IF_ERROR(architecture_.Gemm(stream, device_, scratch, up));
  }
  QMM_RETURN_IF_ERROR(
      LaunchStageHidden(stream, {hidden.rows, products, up_row, false, layer.formula}));
  return architecture_.Gemm(stream, device_, scratch, down);
}

}  // namespace qmm::gpu
