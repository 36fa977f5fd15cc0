// Operands so thin that padding would multiply their size, through the simulator's back end.
#include <gtest/gtest.h>

#include <cstring>
#include <memory>

#include "kernels/base/status_testing.h"
#include "kernels/formats/codec.h"
#include "kernels/hip/gfx950/architecture.h"
#include "kernels/hip/gfx950/tiling.h"
#include "kernels/plugin/loader.h"
#include "kernels/reference/host_matrix.h"

namespace qmm::test {
namespace {

using reference::HostMatrix;

// A column of twos.
HostMatrix Fp8Weights(int64_t rows) {
  HostMatrix weights = HostMatrix::Quantized(Format::kFp8Tensor, rows, 1);
  std::memset(weights.values.data(), EncodeE4M3(2), weights.values.size());
  const float scale = 1;
  std::memcpy(weights.scales.data(), &scale, sizeof(scale));
  return weights;
}

class PaddingTest : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_OK_AND_ASSIGN(started_, LoadBackend("hip-sim"));
    ASSERT_OK_AND_ASSIGN(stream_, started_.backend->CreateStream());
    ASSERT_OK_AND_ASSIGN(weights_, stream_->PackWeights({.matrix = Fp8Weights(1).view()}));
  }

  absl::Status Multiply(const HostMatrix& a, HostMatrix& output) {
    const GemmSegment segment = {.a = a.view(), .output = output.view()};
    absl::Status status = stream_->Gemm({.weights = weights_.get(), .segments = {&segment, 1}});
    status.Update(stream_->Synchronize());
    return status;
  }

  void ExpectTheStreamWorks() {
    ASSERT_OK_AND_ASSIGN(weights_, stream_->PackWeights({.matrix = Fp8Weights(1).view()}));
    const float three = 3;
    HostMatrix output = HostMatrix::Dense(DType::kF32, 1, 1);
    ASSERT_OK(Multiply(HostMatrix::FromFloats(DType::kBF16, 1, 1, {&three, 1}), output));
    EXPECT_EQ(reference::GetElement(output.view(), 0, 0), 6);
  }

  int64_t FreeBytes() const { return started_.backend->FreeBytes().value(); }

  StartedBackend started_;
  std::unique_ptr<Stream> stream_;
  std::unique_ptr<Weights> weights_;
};

TEST_F(PaddingTest, PaddedRowsCountAsScratchUntilTheirStreamIsGone) {
  constexpr int64_t kRows = 512;
  HostMatrix output = HostMatrix::Dense(DType::kBF16, kRows, 1);
  ASSERT_OK(Multiply(HostMatrix::Dense(DType::kBF16, kRows, 1), output));
  EXPECT_GE(started_.backend->ScratchBytes(), kRows * gpu::kStepK * 2);
  stream_.reset();
  EXPECT_EQ(started_.backend->ScratchBytes(), 0);
}

// In both, memory that is as free as before shows that the refusal came before any upload.

TEST_F(PaddingTest, ThinWeightsAreRefusedAtOnce) {
  const int64_t free_bytes = FreeBytes();
  EXPECT_TRUE(Fails(stream_->PackWeights({.matrix = Fp8Weights(1 << 24).view()}).status(),
                    absl::StatusCode::kResourceExhausted,
                    "16777216x1 operand would take 2147483648 bytes once padded"));
  EXPECT_EQ(FreeBytes(), free_bytes);
  ExpectTheStreamWorks();
}

TEST_F(PaddingTest, RowsTooLongForABufferDescriptorAreRefused) {
  const Matrix too_long = {.format = Format::kFp8Tensor, .rows = 16, .cols = hip::kMaxK + 1};
  EXPECT_TRUE(Fails(hip::Gfx950().PackWeights(nullptr, too_long, nullptr),
                    absl::StatusCode::kResourceExhausted, "take at most 67108864"));
}

TEST_F(PaddingTest, ThinActivationsAreRefusedAtOnce) {
  const int64_t free_bytes = FreeBytes();
  HostMatrix output = HostMatrix::Dense(DType::kBF16, 1 << 23, 1);
  EXPECT_TRUE(Fails(Multiply(HostMatrix::Dense(DType::kBF16, 1 << 23, 1), output),
                    absl::StatusCode::kResourceExhausted,
                    "8388608x1 operand would take 2147483648 bytes once padded"));
  EXPECT_EQ(FreeBytes(), free_bytes);
  ExpectTheStreamWorks();
}

}  // namespace
}  // namespace qmm::test
