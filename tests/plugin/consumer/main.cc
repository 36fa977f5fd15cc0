// Asks the server at argv[1] for its plugins, and for swiglu of [1, 2, ..., argv[2]].

#include <cstdlib>
#include <iostream>
#include <numeric>
#include <span>
#include <string>
#include <vector>

#include "qmm/client.h"

int main(int argc, char** argv) {
  if (argc != 3) return EXIT_FAILURE;
  const auto client = qmm::Client::Connect({.address = argv[1]}).value();

  const qmm::ServerInfo info = client->GetServerInfo().value();
  for (const auto& plugin : info.plugins) std::cout << plugin.name << "-" << plugin.version << " ";
  std::cout << "\n";
  for (const std::string& operation : info.operations) std::cout << operation << " ";
  std::cout << "\n";

  std::vector<float> x(std::stoi(argv[2]));
  std::iota(x.begin(), x.end(), 1.0f);
  const qmm::RunOpRequest request = {
      .name = "swiglu",
      .inputs = {{qmm::DType::kF32, {std::ssize(x)}, qmm::Bytes::Borrow(x)}},
      .arguments = {{"gate", "gate"}, {"up", "up"}, {"down", "down"}}};
  const qmm::TensorsResult result = client->RunOp(request).value();
  for (const float y : result.outputs.at(0).values.as<float>()) std::cout << y << " ";
  std::cout << "\n";
}
