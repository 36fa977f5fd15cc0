#include "tests/server/server_process.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <thread>

namespace qmm::test {
namespace {

std::vector<char*> Pointers(std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  std::ranges::transform(strings, pointers.begin(), [](std::string& text) { return text.data(); });
  return pointers;
}

std::string FetchMetrics(const std::string& loopback_address) {
  const int port = std::stoi(loopback_address.substr(loopback_address.rfind(':') + 1));
  const sockaddr_in address{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
  const int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const std::string request = "GET /metrics HTTP/1.0\r\n\r\n";
  std::string page;
  if (connect(fd, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0 &&
      send(fd, request.data(), request.size(), MSG_NOSIGNAL) > 0) {
    char bytes[4096];
    for (ssize_t count; (count = read(fd, bytes, sizeof bytes)) > 0;) page.append(bytes, count);
  }
  close(fd);
  return page;
}

}  // namespace

absl::StatusOr<std::unique_ptr<ServerProcess>> ServerProcess::Start(
    const std::vector<std::string>& flags, const std::map<std::string, std::string>& env) {
  std::unique_ptr<ServerProcess> server(new ServerProcess);
  server->folder_ = std::filesystem::temp_directory_path() / "qmm-server-XXXXXX";
  if (mkdtemp(server->folder_.data()) == nullptr) return absl::ErrnoToStatus(errno, "mkdtemp");
  const std::string address_file = server->folder_ + "/addresses";

  std::vector<std::string> arguments = {QMM_SERVER_PROGRAM, "--metrics_listen=127.0.0.1:0",
                                        "--shutdown_grace=0", "--address_file=" + address_file};
  if (std::ranges::none_of(flags, [](const auto& flag) { return flag.starts_with("--listen="); })) {
    arguments.emplace_back("--listen=127.0.0.1:0");
  }
  arguments.insert(arguments.end(), flags.begin(), flags.end());
  std::vector<std::string> environment;
  environment.reserve(env.size());
  for (const auto& [name, value] : env) (environment.emplace_back(name) += "=") += value;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    if (!env.contains(text.substr(0, text.find('=')))) environment.push_back(text);
  }

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, (server->folder_ + "/log").c_str(),
                                   O_WRONLY | O_CREAT | O_APPEND, 0600);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  const int error = posix_spawn(&server->pid_, QMM_SERVER_PROGRAM, &actions, nullptr,
                                Pointers(arguments).data(), Pointers(environment).data());
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) return absl::ErrnoToStatus(error, QMM_SERVER_PROGRAM);

  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(5);
  while (!std::filesystem::exists(address_file)) {
    if (server->Reap(WNOHANG) || std::chrono::steady_clock::now() > deadline) {
      return absl::UnavailableError("qmm-server did not start:\n" + server->Log());
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  std::ifstream lines(address_file);
  for (std::string line; std::getline(lines, line);) {
    const std::string address = line.substr(line.find('=') + 1);
    if (line.starts_with("grpc=")) server->addresses_.push_back(address);
    if (line.starts_with("metrics=")) server->metrics_address_ = address;
  }
  return server;
}

ServerProcess::~ServerProcess() {
  if (pid_ > 0) {
    Signal(SIGKILL);
    Wait();
  }
  std::error_code ignored;
  std::filesystem::remove_all(folder_, ignored);
}

void ServerProcess::Signal(int signal) const {
  if (!exit_status_) kill(pid_, signal);
}

int ServerProcess::Wait() { return Reap(0) ? *exit_status_ : -1; }

std::string ServerProcess::Log() const {
  std::ostringstream text;
  text << std::ifstream(folder_ + "/log").rdbuf();
  return text.str();
}

double ServerProcess::Metric(const std::string& name) const {
  const std::string page = FetchMetrics(metrics_address_);
  const size_t at = page.find("\n" + name + " ");
  return at == std::string::npos ? NAN : std::strtod(&page[at + name.size() + 2], nullptr);
}

bool ServerProcess::Reap(int wait_options) {
  int status = 0;
  if (!exit_status_ && waitpid(pid_, &status, wait_options) == pid_) {
    exit_status_ = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  }
  return exit_status_.has_value();
}

}  // namespace qmm::test
