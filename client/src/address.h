// What an address, as users write it, says about the servers behind it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace qmm::client {

struct Address {
  static absl::StatusOr<Address> Parse(std::string_view text);

  // A gRPC target for each replica, as of now. Where they cannot be listed, just `target`.
  std::vector<std::string> ListReplicas() const;

  std::string target;                  // for gRPC
  std::vector<std::string> endpoints;  // a target for each literal address
  std::string host;                    // the name to resolve, if there is one
  std::string port;
  std::string unix_path;
  bool single = false;  // whether every connection surely reaches the same server
  bool local = false;   // whether all of them are on this host
};

}  // namespace qmm::client
