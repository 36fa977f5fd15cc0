// Connections whose client has stopped reading. gRPC ends neither a call nor a connection while a
// write to the socket is under way, and a Unix socket has no timeout of its own. gRPC does not give
// out its descriptors either, so they are found among the process's.
#pragma once

#include <sys/types.h>

#include <map>
#include <set>
#include <string>
#include <vector>

#include "server/core/job.h"

namespace qmm::server {

// Not thread-safe.
class FullSockets {
 public:
  // Of the connections to these, as given to gRPC and with the ports that were bound.
  explicit FullSockets(const std::vector<std::string>& addresses);

  // Shuts down those that were full, and no emptier, at every look since `patience` ago.
  void CutOff(TimePoint now, Duration patience);

 private:
  struct Seen {
    int unread_bytes;
    TimePoint since;
  };

  std::set<std::string> names_;  // a port, a path, or a NUL and an abstract name
  std::map<ino_t, Seen> full_;
};

}  // namespace qmm::server
