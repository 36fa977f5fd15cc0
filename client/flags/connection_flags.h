// The flags with which a program reaches a server: --server, --tls, --tls_ca, --tls_cert,
// --tls_key, --tls_server_name and --token_file. QMM_SERVER and QMM_TOKEN in the environment stand
// in for --server and --token_file.
#pragma once

#include "absl/status/statusor.h"
#include "qmm/client.h"

namespace qmm {

// Call after absl::ParseCommandLine. Reads the files that the flags name.
absl::StatusOr<ClientOptions> ClientOptionsFromFlags();

}  // namespace qmm
