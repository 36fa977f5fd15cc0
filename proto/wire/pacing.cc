#include "proto/wire/pacing.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "grpc/support/sync.h"
#include "grpcpp/grpcpp.h"

namespace qmm {
namespace {

// gRPC shows its sockets only to a "socket mutator", whose header it does not install. So this is
// that structure's layout, used only from the oldest to the newest release that CI tests it on.
struct SocketHook {
  enum class Role : int { kDialling, kListening, kAccepted };
  struct Socket {
    int fd;
    Role role;
  };
  struct Methods {
    void* obsolete;
    int (*order)(SocketHook*, SocketHook*);
    void (*dispose)(SocketHook*);
    bool (*visit)(const Socket*, SocketHook*);  // false would drop the connection
  };

  const Methods* methods;
  gpr_refcount owners;
};

bool LayoutIsKnown() {
  const std::pair<std::string, std::string> parts = absl::StrSplit(grpc::Version(), '.');
  int minor = 0;
  return parts.first == "1" && absl::SimpleAtoi(parts.second, &minor) && minor >= 51 && minor <= 83;
}

bool BothEndsHaveOneAddress(int fd) {
  union {
    sockaddr any;
    sockaddr_in v4;
    sockaddr_in6 v6;
  } own = {}, peer = {};
  socklen_t own_size = sizeof own;
  socklen_t peer_size = sizeof peer;
  if (getsockname(fd, &own.any, &own_size) != 0) return false;
  if (getpeername(fd, &peer.any, &peer_size) != 0) return false;
  if (own.any.sa_family == AF_INET) return own.v4.sin_addr.s_addr == peer.v4.sin_addr.s_addr;
  return own.any.sa_family == AF_INET6 && IN6_ARE_ADDR_EQUAL(&own.v6.sin6_addr, &peer.v6.sin6_addr);
}

bool Visit(const SocketHook::Socket* socket, SocketHook* /*hook*/) {
  if (socket->role == SocketHook::Role::kDialling ||
      (socket->role == SocketHook::Role::kAccepted && BothEndsHaveOneAddress(socket->fd))) {
    // It fails on a Unix socket, or where it is forbidden, and the connection works as it is.
    constexpr std::string_view kReno = "reno";
    setsockopt(socket->fd, IPPROTO_TCP, TCP_CONGESTION, kReno.data(), kReno.size());
  }
  return true;
}

}  // namespace

void StopLocalPacing(grpc::ChannelArguments& arguments) {
  static constexpr SocketHook::Methods kMethods = {
      .obsolete = nullptr,
      .order = [](SocketHook*, SocketHook*) { return 0; },
      .dispose = [](SocketHook*) {},
      .visit = Visit};
  static SocketHook hook = {&kMethods, {1}};  // the one owner that never lets go
  if (LayoutIsKnown()) arguments.SetPointer(GRPC_ARG_SOCKET_MUTATOR, &hook);
}

}  // namespace qmm
