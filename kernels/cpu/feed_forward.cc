#include "kernels/cpu/feed_forward.h"

#include <algorithm>
#include <numeric>

#include "kernels/cpu/pieces.h"
#include "kernels/cpu/quantize.h"
#include "kernels/formats/activation.h"
#include "kernels/plugin/routing.h"
#include "kernels/reference/host_matrix.h"

namespace qmm::cpu {
namespace {

// Rows of working memory are padded to this many values, so that kernels can read whole vectors.
constexpr int64_t kRowPadding = 64;
// An element of a hidden row takes about this many times the work of converting one.
constexpr int64_t kActivationCost = 16;
constexpr int64_t kCombineCols = 256;
static_assert(kCombineCols <= kPiece);

const PackedWeights* Packed(const ExpertMatrix& matrix) {
  return static_cast<const PackedWeights*>(matrix.weights);
}

Matrix RowOf(Matrix dense, int64_t row) {
  dense.values.data = ValueAddress(dense, row, 0);
  dense.rows = 1;
  return dense;
}

}  // namespace

void FeedForwardRunner::Run(const LayerSource& layer,
                            std::span<const FeedForwardSegment> segments) {
  layer_ = &layer;
  top_k_ = TopK(layer, segments.front());
  const int64_t up_cols = layer.hidden_cols * (IsGated(layer.formula.gate_packing) ? 2 : 1);
  up_stride_ = RoundUp(up_cols + kRowPadding / 2, kRowPadding);
  result_stride_ = RoundUp(layer.output_cols, kRowPadding);
  // Two bytes for each value, one for its code, and less than one for its scale.
  scratch_stride_ = 4 * RoundUp(std::max(layer.input_cols, layer.hidden_cols), kRowPadding);
  scratch_rows_.Reserve(pool_.threads() * scratch_stride_);
  multiplier_.Reserve();

  const size_t wave_tokens =
      std::max<int64_t>(limits_.wave_bytes / (top_k_ * result_stride_ * sizeof(uint16_t)), 1);
  tokens_.clear();
  for (const FeedForwardSegment& segment : segments) {
    for (int64_t index = 0; index < segment.input.rows; ++index) {
      if (tokens_.size() == wave_tokens) RunWave();
      tokens_.push_back({&segment, index});
    }
  }
  RunWave();
}

void FeedForwardRunner::RunWave() {
  Route();
  if (layer_->routed) results_.Reserve(choices_.size() * result_stride_ * sizeof(uint16_t));

  const int64_t operand_words =
      (RoundUp(layer_->input_cols, kChunk) + RoundUp(layer_->hidden_cols, kChunk)) /
      kernels_.gemm.operands_per_word;
  const size_t pass_rows =
      std::max<int64_t>(limits_.pass_bytes / ((operand_words + up_stride_) * sizeof(float)), 1);
  size_t first = 0;
  do {
    size_t end = std::min(first + pass_rows, rows_.size());
    if (end < rows_.size()) {
      // An expert that would be cut in two starts the next pass, so that it is read only once.
      const size_t start = expert_starts_[choices_[rows_[end]].expert];
      if (start > first) end = start;
    }
    RunPass(std::span(rows_).subspan(first, end - first), /*last=*/end == rows_.size());
    first = end;
  } while (first < rows_.size());
  tokens_.clear();
}

// A counting sort, which keeps each expert's rows in the order of the tokens.
void FeedForwardRunner::Route() {
  choices_.clear();
  expert_starts_.assign(layer_->experts.size(), 0);
  for (int token = 0; token < std::ssize(tokens_); ++token) {
    const auto [segment, index] = tokens_[token];
    for (int64_t j = 0; j < top_k_; ++j) {
      const int expert = ChosenExpert(*layer_, *segment, index * top_k_ + j);
      const float weight =
          layer_->routed ? reference::GetElement(segment->routing_weights, index, j) : 1.0f;
      choices_.push_back({token, expert, weight});
      if (expert != kNoExpert) ++expert_starts_[expert];
    }
  }
  // Each entry becomes its expert's end, and then moves down to its start as the rows are placed.
  std::partial_sum(expert_starts_.begin(), expert_starts_.end(), expert_starts_.begin());
  rows_.resize(expert_starts_.back());
  for (int choice = std::ssize(choices_) - 1; choice >= 0; --choice) {
    const int expert = choices_[choice].expert;
    if (expert != kNoExpert) rows_[--expert_starts_[expert]] = choice;
  }
}

// The last pass of a wave also adds up the tokens' results.
void FeedForwardRunner::RunPass(std::span<const int> rows, bool last) {
  PlanPass(rows);
  const auto up = [&](int64_t task, int thread) {
    up_.RunTask(task, thread, [&](int64_t row) { StoreInput(row, choices_[rows[row]], thread); });
  };
  const auto down = [&](int64_t task, int thread) {
    down_.RunTask(task, thread,
                  [&](int64_t row) { StoreHidden(row, choices_[rows[row]], thread); });
  };

  // Even one token's sum is spread over the threads that the product has woken.
  const int64_t per_token = CeilDiv(layer_->output_cols, kCombineCols);
  const int64_t pieces = last && layer_->routed ? std::ssize(tokens_) * per_token : 0;
  const int64_t awake = std::clamp<int64_t>(down_.tasks().size(), 1, pool_.threads());
  const int64_t step = std::clamp<int64_t>(pieces / awake, 1, RowsPerTask(top_k_ * kCombineCols));
  const auto combine = [&](int64_t task, int /*thread*/) {
    down_.AwaitAll();
    for (int64_t piece = task * step; piece < std::min((task + 1) * step, pieces); ++piece) {
      Combine(piece / per_token, piece % per_token * kCombineCols);
    }
  };
  const auto leave_up = [this](int thread) { up_.Report(thread); };
  const auto leave_down = [this](int thread) { down_.Report(thread); };
  pool_.ParallelFor({{up_.tasks().size(), up, up_.tasks().memory_bound(), leave_up},
                     {down_.tasks().size(), down, down_.tasks().memory_bound(), leave_down},
                     {CeilDiv(pieces, step), combine}});
}

void FeedForwardRunner::PlanPass(std::span<const int> rows) {
  const bool separate_gate = layer_->formula.gate_packing == GatePacking::kSeparate;
  up_groups_.clear();
  down_groups_.clear();
  for (int64_t first = 0, end = 0; first < std::ssize(rows); first = end) {
    const int id = choices_[rows[first]].expert;
    while (end < std::ssize(rows) && choices_[rows[end]].expert == id) ++end;
    const Expert& expert = layer_->experts[id];
    if (separate_gate) up_groups_.push_back({Packed(expert.gate), first, end - first});
    up_groups_.push_back(
        {Packed(expert.up), first, end - first, separate_gate ? layer_->hidden_cols : 0});
    down_groups_.push_back({Packed(expert.down), first, end - first});
  }
  up_.Assign(up_groups_, separate_gate ? 2 : 1, layer_->input_cols);
  down_.Assign(down_groups_, 1, kActivationCost * layer_->hidden_cols);

  up_products_.Reserve(rows.size() * up_stride_ * sizeof(float));
  for (int64_t row = 0; row < std::ssize(rows); ++row) {
    up_.outputs()[row] = {reinterpret_cast<uint8_t*>(UpProducts(row)), DType::kF32};
    const auto [segment, index] = tokens_[choices_[rows[row]].token];
    down_.outputs()[row] =
        layer_->routed ? OutputRow{reinterpret_cast<uint8_t*>(Result(rows[row])), DType::kBF16}
                       : OutputRow{ValueAddress(segment->output, index, 0), segment->output.dtype};
  }
}

void FeedForwardRunner::StoreInput(int64_t row, const Choice& choice, int thread) {
  const Token& token = tokens_[choice.token];
  Matrix input = RowOf(token.segment->input, token.index);
  if (weight_inputs()) {
    const Matrix weighted = ScratchRow(thread, input.cols);
    Piece<float> x;
    for (int64_t col = 0; col < input.cols; col += kPiece) {
      const int length = PieceLength(input, col);
      kernels_.convert.widen(input.dtype, ValueAddress(input, 0, col), length, x);
      for (int i = 0; i < length; ++i) x[i] *= choice.weight;
      kernels_.convert.narrow(x.data(), length, DType::kBF16, /*saturate=*/false,
                              ValueAddress(weighted, 0, col));
    }
    input = weighted;
  }
  StoreOperand(inputs_, row, input, layer_->experts[choice.expert].up.activations, thread);
}

void FeedForwardRunner::StoreHidden(int64_t row, const Choice& choice, int thread) {
  const Matrix hidden = ScratchRow(thread, layer_->hidden_cols);
  kernels_.layer.activate(layer_->formula, UpProducts(row), hidden.cols,
                          static_cast<uint16_t*>(hidden.values.data));
  StoreOperand(hidden_, row, hidden, layer_->experts[choice.expert].down.activations, thread);
}

Matrix FeedForwardRunner::ScratchRow(int thread, int64_t cols) const {
  return {.dtype = DType::kBF16,
          .rows = 1,
          .cols = cols,
          .values = {scratch_rows_.as<uint8_t>() + thread * scratch_stride_}};
}

void FeedForwardRunner::StoreOperand(Operands& operands, int64_t row, const Matrix& dense,
                                     const QuantizeOptions& options, int thread) const {
  if (options.format == Format::kDense) return operands.Store(row, dense, 0);
  uint8_t* scratch = scratch_rows_.as<uint8_t>() + thread * scratch_stride_;
  Matrix quantized = {.format = options.format,
                      .rows = 1,
                      .cols = dense.cols,
                      .values = {scratch + scratch_stride_ / 2},
                      .scales = {scratch + scratch_stride_ / 4 * 3}};
  QuantizeRow(kernels_.convert, dense, options, quantized);
  operands.Store(row, quantized, 0);
}

// Adds up kCombineCols columns of a token's results, from `col`.
void FeedForwardRunner::Combine(int64_t token, int64_t col) const {
  const Matrix output = RowOf(tokens_[token].segment->output, tokens_[token].index);
  const int length = std::min(kCombineCols, output.cols - col);
  Piece<float> sums;
  std::fill_n(sums.begin(), RoundUp(length, kRowPadding), 0.0f);
  for (int64_t index = token * top_k_; index < (token + 1) * top_k_; ++index) {
    const Choice& choice = choices_[index];
    if (choice.expert == kNoExpert) continue;
    kernels_.layer.add_weighted(Result(index) + col, length, weight_inputs() ? 1.0f : choice.weight,
                                sums);
  }
  kernels_.convert.narrow(sums.data(), length, output.dtype, /*saturate=*/false,
                          ValueAddress(output, 0, col));
}

}  // namespace qmm::cpu
