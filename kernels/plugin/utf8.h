// A plugin's text ends up in protobuf strings, and a client rejects a whole message, or stream, for
// one that is not UTF-8. Cutting a message to fit its buffer is enough to cause that.
#pragma once

#include <string>
#include <string_view>

namespace qmm {

// `text`, with U+FFFD for each byte that is no part of a well-formed character.
std::string ValidUtf8(std::string_view text);

}  // namespace qmm
