// Writes protobuf's wire format around tensor bytes, which the generated classes would copy twice.
#pragma once

#include <bit>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "qmm/tensor.h"

namespace qmm::client {

// A serialized message, in pieces that own their bytes.
using Message = std::vector<Bytes>;

// A smaller piece is cheaper to copy than to refer to.
inline constexpr size_t kSmallestSharedPiece = 1024;

inline size_t MessageBytes(const Message& message) {
  size_t size = 0;
  for (const Bytes& piece : message) size += piece.size();
  return size;
}

class WireWriter {
 public:
  WireWriter() { text_.reserve(256); }

  // Takes integers, booleans, and enumerators that have their wire values.
  template <typename Integer>
  void Varint(int field, Integer value) {
    Key(field, kVarint);
    Append(static_cast<uint64_t>(value));
  }

  void Float(int field, float value) {
    Key(field, kFixed32);
    const auto bits = std::bit_cast<uint32_t>(value);
    for (int shift = 0; shift < 32; shift += 8) text_ += static_cast<char>(bits >> shift);
  }

  void String(int field, std::string_view value) {
    Header(field, value.size());
    text_ += value;
  }

  // Refers to bytes that have an owner, and copies borrowed ones.
  void Data(int field, const Bytes& bytes) {
    if (bytes.borrowed()) return String(field, {bytes.as<char>().data(), bytes.size()});
    Header(field, bytes.size());
    Splice(bytes);
  }

  // A message field that has been written already.
  void Serialized(int field, const Message& message) {
    Header(field, MessageBytes(message));
    for (const Bytes& piece : message) {
      if (piece.size() >= kSmallestSharedPiece) {
        Splice(piece);
      } else {
        text_.append(piece.as<char>().data(), piece.size());
      }
    }
  }

  // A message field, whose own fields `write` writes. Its length is padded to a fixed width, so
  // that it can be filled in afterwards.
  template <typename Write>
  void Nested(int field, Write write) {
    Key(field, kLengthDelimited);
    const size_t at = text_.size();
    text_.append(kLengthBytes, '\0');
    const size_t start = size();
    write();
    const size_t length = size() - start;
    for (int i = 0; i < kLengthBytes; ++i) {
      text_[at + i] = static_cast<char>((length >> 7 * i & 0x7F) | (i + 1 < kLengthBytes) << 7);
    }
  }

  size_t size() const { return text_.size() + spliced_bytes_; }

  Message Finish() && {
    const Bytes text = Bytes::Adopt(std::move(text_));
    Message message;
    message.reserve(2 * splices_.size() + 2);
    size_t from = 0;
    for (auto& [at, bytes] : splices_) {
      message.push_back(text.Slice(from, at - from));
      message.push_back(std::move(bytes));
      from = at;
    }
    message.push_back(text.Slice(from, text.size()));
    return message;
  }

 private:
  enum WireType { kVarint = 0, kLengthDelimited = 2, kFixed32 = 5 };
  static constexpr int kLengthBytes = 5;

  void Key(int field, WireType type) { Append(field << 3 | type); }
  void Header(int field, size_t size) {
    Key(field, kLengthDelimited);
    Append(size);
  }
  void Splice(const Bytes& bytes) {
    splices_.emplace_back(text_.size(), bytes);
    spliced_bytes_ += bytes.size();
  }
  void Append(uint64_t value) {
    for (; value >= 0x80; value >>= 7) text_ += static_cast<char>(value | 0x80);
    text_ += static_cast<char>(value);
  }

  std::string text_;
  std::vector<std::pair<size_t, Bytes>> splices_;  // each goes before that byte of text_
  size_t spliced_bytes_ = 0;
};

}  // namespace qmm::client
