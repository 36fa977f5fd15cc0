// Keeps TCP from pacing connections within one host. BBR, the default on many cloud machines,
// spreads a message over the time that it expects the link to need, though here there is no link.
// Such connections get Reno instead, which never paces and which Linux lets any process choose.
#pragma once

namespace grpc {
class ChannelArguments;
}

namespace qmm {

// For a server, where it applies to connections whose two ends have one address, or for a channel
// that reaches only this host. It does nothing on a gRPC later than 1.83; pacing.cc says why.
void StopLocalPacing(grpc::ChannelArguments& arguments);

}  // namespace qmm
