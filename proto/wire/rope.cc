#include "proto/wire/rope.h"

#include <algorithm>
#include <iterator>

namespace qmm {

std::string_view Rope::PieceFrom(size_t offset) const {
  const Piece& piece = *std::prev(std::ranges::upper_bound(pieces_, offset, {}, &Piece::offset));
  return piece.bytes.substr(offset - piece.offset);
}

void Rope::CopyTo(size_t offset, size_t size, void* to) const {
  for (size_t done = 0; done < size;) {
    done += PieceFrom(offset + done).copy(static_cast<char*>(to) + done, size - done);
  }
}

}  // namespace qmm
