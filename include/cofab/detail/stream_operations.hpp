// What a byte stream's operations carry. Their `start`s are compiled in the runtime.
#pragma once

#include <array>
#include <span>

#include <cofab/detail/handle.hpp>
#include <cofab/detail/initiate.hpp>

namespace cofab::detail {

/// The first few buffers of a sequence that are not empty, which is all that one read or write need use.
struct buffer_list {
  template <class BufferSequence>
  explicit buffer_list(const BufferSequence& buffers) {
    const auto end = asio::buffer_sequence_end(buffers);
    for (auto next = asio::buffer_sequence_begin(buffers); next != end && count < parts.size(); ++next) {
      const asio::const_buffer one(*next);
      if (one.size() != 0) parts[count++] = {static_cast<const std::byte*>(one.data()), one.size()};
    }
  }

  std::array<std::span<const std::byte>, 16> parts;
  std::size_t count = 0;
};

struct stream_operation : operation_with<std::size_t> {
  stream_operation(handle of, const buffer_list& memory, bool reading) noexcept
      : stream(std::move(of)), buffers(memory), reads(reading) {}
  void start() noexcept;

  handle stream;
  buffer_list buffers;
  bool reads;
  asio::cancellation_signal inner;
};

}  // namespace cofab::detail
