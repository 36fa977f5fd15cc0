// gRPC's side of each kind of RPC. Messages cross as raw byte buffers, so that tensors are never
// copied into or out of protobuf.
#pragma once

#include <cstdint>

#include "grpcpp/server_context.h"
#include "grpcpp/support/byte_buffer.h"
#include "grpcpp/support/server_callback.h"
#include "server/api/api.h"
#include "server/edge/access.h"
#include "server/edge/live_calls.h"

namespace qmm::server {

// What all reactors share. It outlives them.
struct Site {
  const Api& api;
  Tokens tokens;
  // A stream is not read while it has this many calls or bytes unanswered or unsent.
  int max_stream_calls;
  int64_t max_stream_bytes;
  LiveCalls live;
};

// Each starts a reactor that deletes itself, and empties `request`.
grpc::ServerUnaryReactor* StartUnary(Site& site, Rpc rpc, grpc::CallbackServerContext* context,
                                     const grpc::ByteBuffer* request, grpc::ByteBuffer* response);
grpc::ServerBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer>* StartStreamCalls(
    Site& site, grpc::CallbackServerContext* context);
grpc::ServerReadReactor<grpc::ByteBuffer>* StartPutWeights(Site& site,
                                                           grpc::CallbackServerContext* context,
                                                           grpc::ByteBuffer* response);
grpc::ServerWriteReactor<grpc::ByteBuffer>* StartOpenRegion(Site& site,
                                                            grpc::CallbackServerContext* context,
                                                            const grpc::ByteBuffer* request);

}  // namespace qmm::server
