// One set of weights on a cpu back end of its own.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "gtest/gtest.h"
#include "kernels/cpu/backend.h"
#include "kernels/reference/host_matrix.h"

namespace qmm::cpu {

using reference::HostMatrix;

struct Product {
  Product(std::string_view simd, int threads, const HostMatrix& b)
      : backend(CreateBackend({{"simd", std::string(simd)}, {"threads", std::to_string(threads)}})
                    .value()),
        stream(backend->CreateStream().value()),
        weights(stream->PackWeights({.matrix = b.view()}).value()),
        n(b.rows) {}

  // The float32 product of the first `rows` rows of `a`.
  HostMatrix Of(const HostMatrix& a, int64_t rows) const {
    HostMatrix output = HostMatrix::Dense(DType::kF32, rows, n);
    GemmSegment segment = {.a = a.view(), .output = output.view()};
    segment.a.rows = rows;
    EXPECT_EQ(stream->Gemm({weights.get(), {&segment, 1}}), absl::OkStatus());
    return output;
  }

  std::unique_ptr<Backend> backend;
  std::unique_ptr<Stream> stream;
  std::unique_ptr<Weights> weights;
  int64_t n;
};

}  // namespace qmm::cpu
