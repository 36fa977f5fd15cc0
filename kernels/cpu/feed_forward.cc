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

  const int64_t operand_words = RoundUp(std::max(layer_->input_cols, layer_->hidden_cols), kChunk) /
                                kernels_.gemm.operands_per_word;
  const size_t pass_rows =
      std::max<int64_t>(limits_.pass_bytes / ((operand_words + up_stride_) * sizeof(float)), 1);
  for (size_t first = 0, end = 0; first < rows_.size(); first = end) {
    end = std::min(first + pass_rows, rows_.size());
    if (end < rows_.size()) {
      // An expert that would be cut in two starts the next pass, so that it is read only once.
      const size_t start = expert_starts_[choices_[rows_[end]].expert];
      if (start > first) end = start;
    }
    RunPass(std::span(rows_).subspan(first, end - first));
  }

  if (layer_->routed) {
    ForEachRow(pool_, std::ssize(tokens_), top_k_ * layer_->output_cols,
               [this](int64_t token, int /*thread*/) { Combine(token); });
  }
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

void FeedForwardRunner::RunPass(std::span<const int> rows) {
  up_products_.Reserve(rows.size() * up_stride_ * sizeof(float));
  outputs_.resize(rows.size());

  const bool separate_gate = layer_->formula.gate_packing == GatePacking::kSeparate;
  groups_.clear();
  if (separate_gate) AddGroups(rows, &Expert::gate, 0);
  AddGroups(rows, &Expert::up, separate_gate ? layer_->hidden_cols : 0);
  std::ranges::sort(groups_, {}, &Group::first_row);
  up_tasks_.Assign(groups_);
  groups_.clear();
  AddGroups(rows, &Expert::down, 0);
  down_tasks_.Assign(groups_);

  StoreInputs(rows);
  multiplier_.Run(operands_, up_tasks_, outputs_, &down_tasks_);
  StoreHiddenRows(rows);
  multiplier_.Run(operands_, down_tasks_, outputs_);
}

// A row takes the work of converting `cost` elements. If the product that comes next needs all the
// threads anyway, even a few rows are spread over them, and those left without one prefetch
// weights.
void FeedForwardRunner::ForEachOperandRow(int64_t cost, const TaskList& next, RowBody body) {
  const int64_t rows = operands_.rows();
  const int threads = next.size() >= pool_.threads() ? pool_.threads() : 1;
  const int64_t step = std::min(RowsPerTask(cost), CeilDiv(rows, threads));
  const auto store = [&](int64_t task, int thread) {
    for (int64_t row = task * step; row < std::min((task + 1) * step, rows); ++row) {
      body(row, row > task * step, thread);
    }
  };
  const auto upcoming = [&](int thread) { return next.FirstWeights(thread); };
  pool_.ParallelFor(CeilDiv(rows, step), store, {.upcoming = upcoming});
}

void FeedForwardRunner::StoreInputs(std::span<const int> rows) {
  const int64_t cols = layer_->input_cols;
  operands_.Reset(std::ssize(rows), cols, Packed(layer_->experts[0].up)->kernels().gain);
  const auto options_of = [&](const Choice& choice) -> const QuantizeOptions& {
    return layer_->experts[choice.expert].up.activations;
  };
  ForEachOperandRow(cols, up_tasks_, [&](int64_t row, bool follows, int thread) {
    outputs_[row] = {reinterpret_cast<uint8_t*>(UpProducts(row)), DType::kF32};
    const Choice& choice = choices_[rows[row]];
    const Token& token = tokens_[choice.token];
    const Matrix input = RowOf(token.segment->input, token.index);
    if (weight_inputs()) {
      const Matrix weighted = ScratchRow(thread, cols);
      Piece<float> x;
      for (int64_t col = 0; col < cols; col += kPiece) {
        const int length = PieceLength(input, col);
        kernels_.convert.widen(input.dtype, ValueAddress(input, 0, col), length, x);
        for (int i = 0; i < length; ++i) x[i] *= choice.weight;
        kernels_.convert.narrow(x.data(), length, DType::kBF16, /*saturate=*/false,
                                ValueAddress(weighted, 0, col));
      }
      return StoreOperand(row, weighted, options_of(choice), thread);
    }
    // A thread quantizes a lone token once for all its experts.
    if (follows) {
      const Choice& previous = choices_[rows[row - 1]];
      if (previous.token == choice.token && options_of(previous) == options_of(choice)) {
        return operands_.Copy(row, row - 1);
      }
    }
    StoreOperand(row, input, options_of(choice), thread);
  });
}

void FeedForwardRunner::StoreHiddenRows(std::span<const int> rows) {
  const int64_t cols = layer_->hidden_cols;
  operands_.Reset(std::ssize(rows), cols, Packed(layer_->experts[0].down)->kernels().gain);
  const int64_t cost = kActivationCost * cols;
  ForEachOperandRow(cost, down_tasks_, [&](int64_t row, bool /*follows*/, int thread) {
    const Choice& choice = choices_[rows[row]];
    const Matrix hidden = ScratchRow(thread, cols);
    kernels_.layer.activate(layer_->formula, UpProducts(row), cols,
                            static_cast<uint16_t*>(hidden.values.data));
    StoreOperand(row, hidden, layer_->experts[choice.expert].down.activations, thread);

    const auto [segment, index] = tokens_[choice.token];
    outputs_[row] = layer_->routed
                        ? OutputRow{reinterpret_cast<uint8_t*>(Result(rows[row])), DType::kBF16}
                        : OutputRow{ValueAddress(segment->output, index, 0), segment->output.dtype};
  });
}

Matrix FeedForwardRunner::ScratchRow(int thread, int64_t cols) const {
  return {.dtype = DType::kBF16,
          .rows = 1,
          .cols = cols,
          .values = {scratch_rows_.as<uint8_t>() + thread * scratch_stride_}};
}

void FeedForwardRunner::StoreOperand(int64_t row, const Matrix& dense,
                                     const QuantizeOptions& options, int thread) {
  if (options.format == Format::kDense) return operands_.Store(row, dense, 0);
  uint8_t* scratch = scratch_rows_.as<uint8_t>() + thread * scratch_stride_;
  Matrix quantized = {.format = options.format,
                      .rows = 1,
                      .cols = dense.cols,
                      .values = {scratch + scratch_stride_ / 2},
                      .scales = {scratch + scratch_stride_ / 4 * 3}};
  QuantizeRow(kernels_.convert, dense, options, quantized);
  operands_.Store(row, quantized, 0);
}

void FeedForwardRunner::AddGroups(std::span<const int> rows, ExpertMatrix Expert::* part,
                                  int64_t first_output_col) {
  for (int64_t row = 0; row < std::ssize(rows); ++row) {
    const int expert = choices_[rows[row]].expert;
    if (row == 0 || expert != choices_[rows[row - 1]].expert) {
      groups_.push_back({Packed(layer_->experts[expert].*part), row, 0, first_output_col});
    }
    ++groups_.back().rows;
  }
}

void FeedForwardRunner::Combine(int token) const {
  const Matrix output = RowOf(tokens_[token].segment->output, tokens_[token].index);
  Piece<float> sums;
  for (int64_t col = 0; col < output.cols; col += kPiece) {
    const int length = PieceLength(output, col);
    std::fill_n(sums.begin(), RoundUp(length, kRowPadding), 0.0f);
    for (int64_t index = token * top_k_; index < (token + 1) * top_k_; ++index) {
      const Choice& choice = choices_[index];
      if (choice.expert == kNoExpert) continue;
      kernels_.layer.add_weighted(Result(index) + col, length,
                                  weight_inputs() ? 1.0f : choice.weight, sums);
    }
    kernels_.convert.narrow(sums.data(), length, output.dtype, /*saturate=*/false,
                            ValueAddress(output, 0, col));
  }
}

}  // namespace qmm::cpu
