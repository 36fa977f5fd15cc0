// FeedForward: a batch's tokens are sorted by expert, and go through two grouped products.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/cpu/aligned_buffer.h"
#include "kernels/cpu/grouped_product.h"
#include "kernels/cpu/multiplier.h"
#include "kernels/cpu/operands.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/plugin/backend.h"

namespace qmm::cpu {

// The weights are packed already, so a layer is only a copy of its description.
class CpuLayer final : public Layer {
 public:
  explicit CpuLayer(const LayerSource& source)
      : experts_(source.experts.begin(), source.experts.end()), source_(source) {
    source_.experts = experts_;
  }

  const LayerSource& source() const { return source_; }

 private:
  const std::vector<Expert> experts_;
  LayerSource source_;
};

// What bounds a call's working memory. A wave always holds one token, and a pass one row.
struct FeedForwardLimits {
  // A wave is the tokens that are routed together. It keeps their experts' results until it has
  // them all, since a token's results are added in the order of its choices.
  int64_t wave_bytes = 128 << 20;
  // A pass takes some of a wave's sorted rows through both products.
  int64_t pass_bytes = 64 << 20;
};

// Keeps its working memory from call to call, so it is for one thread at a time.
class FeedForwardRunner {
 public:
  FeedForwardRunner(const Kernels& kernels, ThreadPool& pool, Operands& operands,
                    Multiplier& multiplier, FeedForwardLimits limits = {})
      : kernels_(kernels),
        pool_(pool),
        multiplier_(multiplier),
        limits_(limits),
        inputs_(operands),
        hidden_(kernels),
        up_(kernels, pool.threads(), inputs_, multiplier),
        down_(kernels, pool.threads(), hidden_, multiplier, &up_) {}

  // Throws std::bad_alloc.
  void Run(const LayerSource& layer, std::span<const FeedForwardSegment> segments);

 private:
  struct Token {
    const FeedForwardSegment* segment;
    int64_t index;  // within the segment
  };

  // One of a token's top_k choices.
  struct Choice {
    int token;   // within the wave
    int expert;  // or kNoExpert
    float weight;
  };

  void RunWave();
  void Route();
  void RunPass(std::span<const int> rows, bool last);
  void PlanPass(std::span<const int> rows);
  void StoreInput(int64_t row, const Choice& choice, int thread);
  void StoreHidden(int64_t row, const Choice& choice, int thread);
  void StoreOperand(Operands& operands, int64_t row, const Matrix& dense,
                    const QuantizeOptions& options, int thread) const;
  void Combine(int64_t token, int64_t col) const;

  bool weight_inputs() const { return layer_->routed && layer_->formula.weight_inputs; }
  float* UpProducts(int64_t row) const { return up_products_.as<float>() + row * up_stride_; }
  uint16_t* Result(int64_t choice) const {
    return results_.as<uint16_t>() + choice * result_stride_;
  }
  // A thread's own room for a BF16 row, and then for that row's codes and scales.
  Matrix ScratchRow(int thread, int64_t cols) const;

  const Kernels& kernels_;
  ThreadPool& pool_;
  Multiplier& multiplier_;
  const FeedForwardLimits limits_;

  // The current call.
  const LayerSource* layer_ = nullptr;
  int64_t top_k_ = 1;
  int64_t up_stride_ = 0;
  int64_t result_stride_ = 0;
  int64_t scratch_stride_ = 0;
  ScratchBuffer scratch_rows_;

  // The current wave.
  std::vector<Token> tokens_;
  std::vector<Choice> choices_;  // [tokens, top_k]
  std::vector<int> rows_;        // the choices that are in the layer, sorted by expert
  std::vector<int> expert_starts_;
  ScratchBuffer results_;  // BF16, a row for each choice

  // The current pass.
  std::vector<Group> up_groups_;
  std::vector<Group> down_groups_;
  Operands& inputs_;
  Operands hidden_;
  GroupedProduct up_;  // and the gate's
  GroupedProduct down_;
  ScratchBuffer up_products_;  // float32; a separate gate's come before the up matrix's
};

}  // namespace qmm::cpu
