#include "client/src/address.h"

#include <arpa/inet.h>
#include <netdb.h>

#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace qmm::client {
namespace {

struct HostPort {
  std::string host;  // without an IPv6 literal's brackets
  std::string port;
  int family = AF_UNSPEC;  // of a literal
  bool loopback = false;
};

std::optional<HostPort> SplitHostPort(const std::string& text) {
  const size_t colon = text.rfind(':');
  if (colon == std::string::npos || colon == 0) return std::nullopt;
  HostPort split = {text.substr(0, colon), text.substr(colon + 1)};
  int port = 0;
  if (!absl::SimpleAtoi(split.port, &port) || port < 1 || port > 65535) return std::nullopt;

  in_addr v4;
  in6_addr v6;
  if (split.host.starts_with('[') && split.host.ends_with(']')) {
    split.host = split.host.substr(1, split.host.size() - 2);
    if (inet_pton(AF_INET6, split.host.c_str(), &v6) != 1) return std::nullopt;
    split.family = AF_INET6;
    split.loopback = IN6_IS_ADDR_LOOPBACK(&v6) || IN6_IS_ADDR_UNSPECIFIED(&v6);
  } else if (inet_pton(AF_INET, split.host.c_str(), &v4) == 1) {
    split.family = AF_INET;
    split.loopback = ntohl(v4.s_addr) >> 24 == IN_LOOPBACKNET || v4.s_addr == INADDR_ANY;
  } else if (split.host.find_first_of(":/ ") != std::string::npos) {
    return std::nullopt;
  } else {
    split.loopback = absl::EqualsIgnoreCase(split.host, "localhost");
  }
  return split;
}

std::string LiteralTarget(int family, const std::string& host, const std::string& port) {
  return family == AF_INET ? absl::StrCat("ipv4:", host, ":", port)
                           : absl::StrCat("ipv6:[", host, "]:", port);
}

bool RemovePrefix(std::string& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.erase(0, prefix.size());
  return true;
}

}  // namespace

absl::StatusOr<Address> Address::Parse(std::string_view text) {
  std::string rest(text);
  absl::StripAsciiWhitespace(&rest);
  Address address = {.target = rest};
  const auto refuse = [&](const char* expected) {
    return absl::InvalidArgumentError(
        absl::StrCat("address \"", absl::CHexEscape(std::string(text)), "\": expected ", expected));
  };

  if (RemovePrefix(rest, "unix://") || RemovePrefix(rest, "unix:")) {
    if (rest.empty()) return refuse("a path after unix:");
    address.unix_path = rest;
  }
  if (!address.unix_path.empty() || rest.starts_with("unix-abstract:")) {
    address.single = address.local = true;
    return address;
  }
  if (rest.starts_with("http://") || rest.starts_with("https://")) {
    return refuse("HOST:PORT, with no URL scheme");
  }
  for (const char* scheme : {"dns:///", "ipv4:", "ipv6:"}) RemovePrefix(rest, scheme);
  if (absl::StrContains(rest, ":/")) return address;  // another of gRPC's resolvers

  const std::vector<std::string> items = absl::StrSplit(rest, ',');
  std::vector<std::string> literals;
  address.local = true;
  for (const std::string& item : items) {
    const auto split = SplitHostPort(std::string(absl::StripAsciiWhitespace(item)));
    if (!split) return refuse("HOST:PORT, unix:PATH or a comma-separated list of IP:PORT");
    address.local &= split->loopback;
    if (split->family == AF_UNSPEC) {
      if (items.size() > 1) return refuse("IP addresses, not names, in a list");
      address.target = absl::StrCat("dns:///", rest);
      address.host = split->host;
      address.port = split->port;
      address.single = split->loopback;
      return address;
    }
    address.endpoints.push_back(LiteralTarget(split->family, split->host, split->port));
    if (address.endpoints.back().compare(0, 5, address.endpoints[0], 0, 5) != 0) {
      return refuse("addresses of one family in a list");
    }
    literals.push_back(address.endpoints.back().substr(5));
  }
  address.target = address.endpoints[0].substr(0, 5) + absl::StrJoin(literals, ",");
  address.single = items.size() == 1;
  return address;
}

std::vector<std::string> Address::ListReplicas() const {
  if (!endpoints.empty()) return endpoints;
  const addrinfo hints = {.ai_flags = AI_ADDRCONFIG, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (single || host.empty() || getaddrinfo(host.c_str(), nullptr, &hints, &found) != 0) {
    return {target};
  }
  std::vector<std::string> replicas;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    char literal[NI_MAXHOST];
    if (getnameinfo(entry->ai_addr, entry->ai_addrlen, literal, sizeof literal, nullptr, 0,
                    NI_NUMERICHOST) == 0) {
      replicas.push_back(LiteralTarget(entry->ai_family, literal, port));
    }
  }
  freeaddrinfo(found);
  // Behind a proxy even one address may be out of reach; the name itself never is.
  if (replicas.size() <= 1) return {target};
  return replicas;
}

}  // namespace qmm::client
