#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <cofab/detail/initiate.hpp>
#include <cofab/detail/session_operations.hpp>
#include <cofab/region.hpp>
#include <cofab/stats.hpp>

namespace cofab {
namespace detail {

struct single_transfer : transfer_operation {
  single_transfer(handle target, unsigned on_lane, direction which, region local, remote_region remote) noexcept
      : transfer_operation(std::move(target), on_lane, which), only(std::move(local), std::move(remote)) {
    entries = 1;
    entry = &only_entry;
  }
  static transfer_entry only_entry(const transfer_operation& op, std::size_t index) noexcept;

  transfer only;
};

struct batch_transfer : transfer_operation {
  batch_transfer(handle target, unsigned on_lane, direction which, std::vector<transfer> batch,
                 std::optional<std::span<const std::byte>> notice) noexcept;
  std::vector<transfer> all;
};

template <class T>
concept owns_its_bytes = std::same_as<T, std::string> || std::same_as<T, std::vector<std::byte>>;

template <owns_its_bytes T>
struct owning_send : send_operation {
  owning_send(handle target, unsigned on_lane, T what) noexcept
      : send_operation(std::move(target), on_lane, {}), kept(std::move(what)) {
    owns_bytes = true;
    bytes = std::as_bytes(std::span(kept));
    size = bytes.size();
  }
  T kept;
};

template <owns_its_bytes T>
struct owning_batch : batch_transfer {
  owning_batch(handle target, unsigned on_lane, std::vector<transfer> batch, T notice) noexcept
      : batch_transfer(std::move(target), on_lane, direction::write, std::move(batch), std::span<const std::byte>{}),
        kept(std::move(notice)) {
    bytes = std::as_bytes(std::span(kept));
    size = bytes.size();
  }
  T kept;
};

struct region_send : send_operation {
  region_send(handle target, unsigned on_lane, region from) noexcept;
  region kept;
};

struct region_receive : receive_into_operation {
  region_receive(handle target, unsigned on_lane, region memory) noexcept;
};

/// Anything that a message can be made from, as bytes.
class byte_source {
 public:
  template <class T>
    requires std::convertible_to<const T&, std::span<const std::byte>> ||
             std::convertible_to<const T&, std::string_view> || std::convertible_to<const T&, asio::const_buffer>
  byte_source(const T& source) noexcept {
    if constexpr (std::convertible_to<const T&, std::span<const std::byte>>) {
      bytes = source;
    } else if constexpr (std::same_as<std::remove_extent_t<T>, char> && std::is_bounded_array_v<T>) {
      bytes = std::as_bytes(std::span(source).first(std::size(source) - (source[std::size(source) - 1] == 0 ? 1 : 0)));
    } else if constexpr (std::convertible_to<const T&, std::string_view>) {
      bytes = std::as_bytes(std::span<const char>(std::string_view(source)));
    } else {
      const asio::const_buffer buffer = source;
      bytes = {static_cast<const std::byte*>(buffer.data()), buffer.size()};
    }
  }
  byte_source(const std::byte* data, std::size_t size) noexcept : bytes(data, size) {}
  template <std::contiguous_iterator Iterator>
  byte_source(Iterator first, Iterator last) noexcept : bytes(first, last) {}
  /// It may hold a shorter text, or bytes that end in a zero: pass a `std::string_view` or `asio::buffer(array)`.
  template <std::size_t Size>
  byte_source(char (&array)[Size]) = delete;
  byte_source() = default;

  std::span<const std::byte> bytes;
};

}  // namespace detail

/// A connection to one peer: a shared, nullable handle that stays on its runtime's thread. Once the last handle and
/// operation are gone, or the io_context or the program ends, the session delivers what was sent and closes by itself.
///
/// "Bytes" below are a `std::span<const std::byte>`, an `asio::const_buffer` or a `std::string_view`, or anything that
/// converts to one, such as `{pointer, size}` to `std::byte`s. A `const char` array is sent whole, less a last byte
/// that is zero, as a string literal's is. A mutable one does not compile. Every member throws errc::null_handle on a
/// null session, unless it is noexcept.
class session {
 public:
  using executor_type = asio::io_context::executor_type;

  /// How many lanes a session has.
  static constexpr unsigned lane_count = 4;

  session() = default;

  explicit operator bool() const noexcept { return static_cast<bool>(core_); }
  /// Equal when both are the same lane of the same session, or both null.
  bool operator==(const session&) const = default;
  [[nodiscard]] executor_type get_executor() const { return detail::io_executor_of(core_, "session"); }

  /// Sends one message of any size, from any memory, which must stay valid until completion. A large message waits
  /// until the peer receives it. Sends arrive, and succeed, in the order they were started, and each leaves once the
  /// writes started before it on its lane have ended.
  ///
  /// Completes with `(std::error_code)`. Cancelling withdraws the message at once, unless the fabric is moving it: then
  /// terminal cancellation withdraws it within `cancel_grace`, and other kinds do nothing.
  template <class Token = detail::default_token>
  auto async_send(detail::byte_source bytes, Token&& token = {}) const {
    return detail::initiate<detail::send_operation, Token>(owner(), token, core_, lane_, bytes.bytes);
  }

  /// As above, and keeps a temporary `std::string` or `std::vector<std::byte>` for as long as it is needed.
  template <detail::owns_its_bytes T, class Token = detail::default_token>
  auto async_send(T&& bytes, Token&& token = {}) const {
    return detail::initiate<detail::owning_send<T>, Token>(owner(), token, core_, lane_, std::forward<T>(bytes));
  }

  /// As above, and keeps the region for as long as it is needed. A large message leaves from the region's own
  /// registration, so a NIC needs no copy of it.
  template <std::same_as<region> Region, class Token = detail::default_token>
  auto async_send(Region from, Token&& token = {}) const {
    return detail::initiate<detail::region_send, Token>(owner(), token, core_, lane_, std::move(from));
  }

  /// Sends an Asio buffer sequence as one message. Its bytes must stay valid until completion, but the sequence itself
  /// need not. Otherwise as `async_send`.
  template <class ConstBufferSequence, class Token = detail::default_token>
    requires asio::is_const_buffer_sequence<ConstBufferSequence>::value
  auto async_send_gather(const ConstBufferSequence& buffers, Token&& token = {}) const {
    detail::gather_send_operation::part_list parts;
    for (auto next = asio::buffer_sequence_begin(buffers); next != asio::buffer_sequence_end(buffers); ++next)
      parts.push_back(detail::byte_source(asio::const_buffer(*next)).bytes);
    return detail::initiate<detail::gather_send_operation, Token>(owner(), token, core_, lane_, std::move(parts));
  }

  /// Copies and sends a message of up to 16,000 bytes (8 KiB on lanes other than 0) if there is room now. After
  /// `false`, use `async_send`, which waits or says why it cannot.
  [[nodiscard]] bool try_send(detail::byte_source bytes) const;

  /// Receives the next message.
  ///
  /// Completes with `(std::error_code, message)`. Cancelling ends it at once and loses nothing.
  template <class Token = detail::default_token>
  auto async_receive(Token&& token = {}) const {
    return detail::initiate<detail::receive_operation, Token>(owner(), token, core_, lane_);
  }

  /// Receives the next message into the start of `into`. One that does not fit stays, and the result is
  /// errc::message_too_large with the size that it needs.
  ///
  /// Completes with `(std::error_code, std::size_t size)`. Cancelling ends it at once and loses nothing, though `into`
  /// may have changed; unless the peer is writing a large message straight into it: then terminal cancellation does
  /// that within `cancel_grace`, and other kinds do nothing.
  template <class Token = detail::default_token>
  auto async_receive_into(region into, Token&& token = {}) const {
    return detail::initiate<detail::region_receive, Token>(owner(), token, core_, lane_, std::move(into));
  }

  /// The next message if all of it is here. If that is a large one, this starts fetching it. After an empty result,
  /// use `async_receive` or `async_wait_readable`, which wait or say why they cannot.
  [[nodiscard]] std::optional<message> try_receive() const;

  /// Waits until there is a message to receive. It consumes nothing.
  ///
  /// Completes with `(std::error_code)`. Cancelling ends it at once.
  template <class Token = detail::default_token>
  auto async_wait_readable(Token&& token = {}) const {
    return detail::initiate<detail::wait_readable_operation, Token>(owner(), token, core_, lane_);
  }

  /// Writes `from.size()` bytes to the start of `to`. Success means that they have landed.
  ///
  /// Completes with `(std::error_code)`. Cancelling ends it at once if none of it has been posted. Otherwise terminal
  /// cancellation ends it within `cancel_grace`, perhaps partly applied, and other kinds do nothing.
  template <class Token = detail::default_token>
  auto async_write(region from, remote_region to, Token&& token = {}) const {
    return detail::initiate<detail::single_transfer, Token>(owner(), token, core_, lane_, detail::direction::write,
                                                            std::move(from), std::move(to));
  }

  /// Reads `to.size()` bytes from the start of `from`. Completes and cancels as `async_write` does.
  template <class Token = detail::default_token>
  auto async_read(remote_region from, region to, Token&& token = {}) const {
    return detail::initiate<detail::single_transfer, Token>(owner(), token, core_, lane_, detail::direction::read,
                                                            std::move(to), std::move(from));
  }

  /// Writes every entry, in no particular order; all are checked before any is posted. Completes once, and cancels, as
  /// `async_write` does.
  template <class Token = detail::default_token>
  auto async_write_batch(std::vector<transfer> batch, Token&& token = {}) const {
    return start_batch<Token>(token, detail::direction::write, std::move(batch), std::nullopt);
  }

  /// As `async_write_batch`, and sends `notice` as a message once every byte has landed. It must stay valid until
  /// completion. Terminal cancellation after the bytes have landed withdraws the notice alone, and the session goes on.
  template <class Token = detail::default_token>
  auto async_write_and_notify(std::vector<transfer> batch, detail::byte_source notice, Token&& token = {}) const {
    return start_batch<Token>(token, detail::direction::write, std::move(batch), notice.bytes);
  }

  /// As above, and keeps a temporary `std::string` or `std::vector<std::byte>` for as long as it is needed.
  template <detail::owns_its_bytes T, class Token = detail::default_token>
  auto async_write_and_notify(std::vector<transfer> batch, T&& notice, Token&& token = {}) const {
    return detail::initiate<detail::owning_batch<T>, Token>(owner(), token, core_, lane_, std::move(batch),
                                                            std::forward<T>(notice));
  }

  /// Reads every entry; otherwise as `async_write_batch`.
  template <class Token = detail::default_token>
  auto async_read_batch(std::vector<transfer> batch, Token&& token = {}) const {
    return start_batch<Token>(token, detail::direction::read, std::move(batch), std::nullopt);
  }

  /// Atomically adds to the 64-bit word at the start of `word`, which must be 8-byte aligned and have
  /// access::remote_read_write.
  ///
  /// Completes with `(std::error_code, std::uint64_t before)`. Cancels as `async_write` does.
  template <class Token = detail::default_token>
  auto async_fetch_add(remote_region word, std::uint64_t amount, Token&& token = {}) const {
    return detail::initiate<detail::atomic_operation, Token>(owner(), token, core_, std::move(word),
                                                             detail::atomic_kind::fetch_add, amount, std::uint64_t{0});
  }

  /// Atomically stores `desired` if the word holds `expected`; otherwise as `async_fetch_add`.
  template <class Token = detail::default_token>
  auto async_compare_swap(remote_region word, std::uint64_t expected, std::uint64_t desired, Token&& token = {}) const {
    return detail::initiate<detail::atomic_operation, Token>(owner(), token, core_, std::move(word),
                                                             detail::atomic_kind::compare_swap, desired, expected);
  }

  /// Finishes the sends and transfers already started, drops what was not read, and closes. Success proves that every
  /// message sent reached the peer's runtime. It gives up after `peer_timeout` without progress. Whatever the result,
  /// the peer no longer reaches this runtime's memory through this session.
  ///
  /// Completes with `(std::error_code)`. Terminal cancellation aborts the session after `cancel_grace`; other kinds do
  /// nothing.
  template <class Token = detail::default_token>
  auto async_close(Token&& token = {}) const {
    return detail::initiate<detail::close_operation, Token>(owner(), token, core_, true);
  }

  /// Waits until the session has ended, whoever ends it. Messages that had arrived can still be read. Like any pending
  /// operation, it keeps the session from closing by itself.
  ///
  /// Completes with `(std::error_code)`: success after an orderly close, and otherwise the cause. Cancelling ends it at
  /// once.
  template <class Token = detail::default_token>
  auto async_wait_closed(Token&& token = {}) const {
    return detail::initiate<detail::close_operation, Token>(owner(), token, core_, false);
  }

  /// Closes now, delivering nothing more. Pending operations end with errc::closed. Does nothing on a null session.
  void abort() const;

  /// The same session, with its messages on another of its `lane_count` lanes. Each lane has its own order and its own
  /// back-pressure, so one that is not being read holds up no other. Lane 0 is the default and lane 1 is free for
  /// applications; the mesh uses 3, and RPC 0 and 2, where a receive then fails with errc::lane_in_use. Lane 0 holds
  /// 512 KiB of unread messages, and treats one over 128 KiB as large. The others hold 32 KiB, and treat one over 8 KiB
  /// as large. Throws errc::out_of_range.
  [[nodiscard]] session lane(unsigned index) const;

  /// False once either side has begun to close, or the session has failed.
  [[nodiscard]] bool is_open() const noexcept;
  /// Why the session ended, in words; empty while it is open.
  [[nodiscard]] std::string close_reason() const;
  /// libfabric's provider, or "shm" for shared memory.
  [[nodiscard]] std::string provider() const;
  /// The other end, as a numeric "host:port".
  [[nodiscard]] std::string peer_address() const;
  /// What the session has done, on all its lanes.
  [[nodiscard]] session_stats stats() const;
  /// Every pair of addresses that this side knows of: all that it considered if it dialled, and otherwise those that
  /// the peer has used. Empty for a session that takes no rails.
  [[nodiscard]] std::vector<rail_status> rails() const;

 private:
  friend struct detail::internals;

  [[nodiscard, gnu::always_inline]] detail::loop& owner() const { return core_.checked("session").owner(); }

  template <class Token>
  auto start_batch(Token& token, detail::direction way, std::vector<transfer> batch,
                   std::optional<std::span<const std::byte>> notice) const {
    return detail::initiate<detail::batch_transfer, Token>(owner(), token, core_, lane_, way, std::move(batch), notice);
  }

  detail::handle core_;
  unsigned lane_ = 0;
};

}  // namespace cofab
