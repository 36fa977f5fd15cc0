// The lines that gRPC and protobuf would write to standard error on their own.
#pragma once

namespace qmm::server {

// Sends them to the server's log, in its format and within a budget, since any caller can provoke
// one with a failed handshake or text that is not UTF-8. Call it once, after ConfigureLog.
void CaptureLibraryLogs();

}  // namespace qmm::server
