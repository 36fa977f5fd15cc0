// Which congestion control the two ends of a connection get, as the server and client set up gRPC.
#include <gtest/gtest.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <string>

#include "client/src/grpc_support.h"
#include "grpcpp/generic/async_generic_service.h"
#include "grpcpp/grpcpp.h"
#include "server/edge/tuning.h"

namespace qmm::test {
namespace {

std::string CongestionControl(int fd) {
  char name[32] = {};
  socklen_t size = sizeof name - 1;
  return getsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, name, &size) == 0 ? name : "unknown";
}

std::string SystemDefault() {
  const int fd = socket(AF_INET, SOCK_STREAM, 0);
  std::string name = CongestionControl(fd);
  close(fd);
  return name;
}

// Zero if it has none.
int Port(int fd, decltype(getsockname) get_name) {
  sockaddr_in6 name = {};  // IPv4 has its port in the same place
  socklen_t size = sizeof name;
  if (get_name(fd, reinterpret_cast<sockaddr*>(&name), &size) != 0) return 0;
  return name.sin6_family == AF_UNIX ? 0 : ntohs(name.sin6_port);
}

class Loopback : public testing::Test {
 protected:
  void SetUp() override {
    setenv("no_grpc_proxy", "127.0.0.2", /*replace=*/1);
    // CI must notice when it moves to a release that pacing.cc leaves out.
    if (std::stoi(grpc::Version().substr(2)) > 83 && std::getenv("CI") == nullptr) {
      GTEST_SKIP() << "proto/wire/pacing.cc does not know this gRPC";
    }
  }

  // Connects to a new server on `host`, and looks at both ends.
  void Connect(const std::string& host, bool known_to_be_local) {
    grpc::CallbackGenericService service;
    grpc::ServerBuilder builder;
    server::TuneTransport(builder, {});
    int port = 0;
    builder.RegisterCallbackGenericService(&service);
    builder.AddListeningPort(host + ":0", grpc::InsecureServerCredentials(), &port);
    const auto server = builder.BuildAndStart();
    ASSERT_NE(server, nullptr);

    client::Address address = *client::Address::Parse(host + ":" + std::to_string(port));
    address.local = known_to_be_local;
    const client::Connection connection({}, address);
    const auto deadline = std::chrono::system_clock::now() + std::chrono::minutes(1);
    ASSERT_TRUE(connection.channel->WaitForConnected(deadline));

    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
      const int fd = std::stoi(entry.path().filename());
      const int peer = Port(fd, getpeername);
      if (peer == port) client_end_ = CongestionControl(fd);
      if (peer != 0 && Port(fd, getsockname) == port) server_end_ = CongestionControl(fd);
    }
  }

  std::string client_end_;
  std::string server_end_;
};

TEST_F(Loopback, IsNotPacedAtEitherEnd) {
  Connect("127.0.0.1", /*known_to_be_local=*/true);
  EXPECT_EQ(client_end_, "reno");
  EXPECT_EQ(server_end_, "reno");
}

// A connection to 127.0.0.2 comes from 127.0.0.1, so it looks like one between two hosts.
TEST_F(Loopback, LeavesOtherConnectionsToTheSystem) {
  Connect("127.0.0.2", /*known_to_be_local=*/false);
  EXPECT_EQ(client_end_, SystemDefault());
  EXPECT_EQ(server_end_, SystemDefault());
}

}  // namespace
}  // namespace qmm::test
