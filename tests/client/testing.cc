#include "tests/client/testing.h"

#include <dlfcn.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

namespace qmm::test {

std::unique_ptr<ServerProcess> StartServer(Flags flags) {
  flags.insert(flags.begin(),
               {"--backend=cpu", "--allow_shared_memory", "--plugins=" QMM_SWIGLU_PLUGIN});
  return ServerProcess::Start(flags).value();
}

std::unique_ptr<Client> Connect(ClientOptions options) {
  return Client::Connect(std::move(options)).value();
}

Flags MockBackendFlags(const std::string& runtime) {
  const char* driver = runtime == "cuda" ? QMM_MOCK_CUDA : QMM_MOCK_HIP;
  EXPECT_NE(dlopen(driver, RTLD_NOW), nullptr) << dlerror();
  return {"--plugins=" QMM_SWIGLU_PLUGIN ":" QMM_MOCK_BACKEND, "--backend=mock",
          "--plugin_arg=mock.runtime=" + runtime};
}

std::string Contents(const Bytes& bytes) {
  std::string contents(bytes.size(), '\0');
  EXPECT_OK(CopyBytes(Bytes::Borrow(contents), bytes));
  return contents;
}

Tensor PlacedCopy(Client& client, const Tensor& tensor, Placement placement) {
  Tensor copy = client.AllocateTensor(tensor.dtype, tensor.shape, placement).value();
  EXPECT_OK(CopyBytes(copy.values, tensor.values));
  return copy;
}

Tensor Filled(Shape shape, float value) {
  const int64_t count = std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
  return {DType::kF32, std::move(shape), Bytes::Adopt(std::vector(count, value))};
}

PutWeightsRequest FilledWeights(const std::string& name, int64_t n, int64_t k, float value) {
  const QuantizeOptions exact = {Format::kFp8Tensor, /*static_scale=*/1.0f};
  return {.name = name, .weights = {Filled({n, k}, value), exact}, .replace = true};
}

ScaledGemmRequest Product(Tensor a, const std::string& weights) {
  return {.a = {std::move(a)}, .b = {WeightsRef{weights}}, .output_dtype = DType::kF32};
}

absl::StatusOr<float> UniformValue(const absl::StatusOr<TensorResult>& result) {
  QMM_RETURN_IF_ERROR(result.status());
  const std::string contents = Contents(result->output.values);
  const auto values = Bytes::Borrow(contents).as<float>();
  return std::ranges::count(values, values[0]) == std::ssize(values) ? values[0] : NAN;
}

std::future<absl::StatusOr<TensorResult>> StartProduct(Client& client, ScaledGemmRequest request,
                                                       CallOptions options, CallHandle* handle) {
  const auto promise = std::make_shared<std::promise<absl::StatusOr<TensorResult>>>();
  const CallHandle call = client.ScaledGemmAsync(
      std::move(request), [promise](auto result) { promise->set_value(std::move(result)); },
      std::move(options));
  if (handle != nullptr) *handle = call;
  return promise->get_future();
}

}  // namespace qmm::test
