// The C++ client behind a pipe, so that python/test_scenarios.py can hold both clients to one
// table. Usage: client_driver ADDRESS MAX_ATTEMPTS. Each line of input is a command, a name, a
// timeout in seconds, and for `put` a value and a number of rows, or for `pinned_feed_forward` a
// digest. Each line of output is OK and the result's first value, or an error code.
#include <iostream>
#include <string>
#include <vector>

#include "kernels/base/status_macros.h"
#include "qmm/client.h"

namespace qmm {
namespace {

Tensor Filled(int64_t rows, int64_t cols, float value) {
  return {DType::kF32, {rows, cols}, Bytes::Adopt(std::vector(rows * cols, value))};
}

absl::StatusOr<float> Run(Client& client, const std::string& command, const std::string& name,
                          const CallOptions& options) {
  const Tensor x = Filled(2, 64, 1);
  if (command == "put") {
    float value = 0;
    int64_t rows = 0;
    std::cin >> value >> rows;
    const Operand weights = {Filled(rows, 64, value), {Format::kFp8Tensor, /*static_scale=*/1.0f}};
    QMM_RETURN_IF_ERROR(
        client.PutWeights({.name = name, .weights = weights, .replace = true}, options).status());
    return 0;
  }
  if (command == "delete") {
    QMM_RETURN_IF_ERROR(client.DeleteWeights(name, options));
    return 0;
  }
  if (command == "run_op") {
    const RunOpRequest request = {"swiglu", {x}, {{"gate", name}, {"up", name}, {"down", name}}};
    QMM_ASSIGN_OR_RETURN(const TensorsResult result, client.RunOp(request, options));
    return result.outputs.at(0).values.as<float>()[0];
  }
  if (command == "experts") {
    const FeedForwardRequest request = {
        .input = x,
        .layer = {.up = "up{}", .down = "w{}", .expert_count = 5, .formula = {Activation::kRelu}},
        .expert_ids = ExpertIds{ExpertIds::Type::kI32, {2, 1}, Bytes::Adopt(std::vector{0, 0})},
        .routing_weights = Filled(2, 1, 1),
        .output_dtype = DType::kF32};
    QMM_ASSIGN_OR_RETURN(const TensorResult result, client.FeedForward(request, options));
    return result.output.values.as<float>()[0];
  }
  const FeedForwardLayer layer = {.up = "up", .down = name, .formula = {Activation::kRelu}};
  std::string digest;
  if (command == "pinned_feed_forward") std::cin >> digest;
  const auto result =
      command.ends_with("feed_forward")
          ? client.FeedForward(
                {.input = x, .layer = layer, .output_dtype = DType::kF32, .weights_digest = digest},
                options)
          : client.ScaledGemm({.a = {x}, .b = {WeightsRef{name}}, .output_dtype = DType::kF32},
                              options);
  QMM_RETURN_IF_ERROR(result.status());
  return result->output.values.as<float>()[0];
}

}  // namespace
}  // namespace qmm

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  const auto client =
      qmm::Client::Connect({.address = argv[1], .max_attempts = std::stoi(argv[2])});
  if (!client.ok()) return 2;
  std::string command;
  std::string name;
  std::cout.precision(9);
  for (double seconds = 0; std::cin >> command >> name >> seconds; std::cout << '\n'
                                                                             << std::flush) {
    const auto value = qmm::Run(**client, command, name, {.timeout = absl::Seconds(seconds)});
    std::cout << absl::StatusCodeToString(value.status().code()) << ' ' << value.value_or(0);
  }
}
