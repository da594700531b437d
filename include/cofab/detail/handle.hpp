// Reference counting for objects that stay on one thread.
#pragma once

#include <atomic>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <system_error>
#include <utility>

namespace cofab::detail {

class loop;

/// 0 until the thread has used a loop. Unlike a thread's id, it is never used again.
extern constinit thread_local std::uint64_t thread_number;
/// Makes the loop this thread's, or throws errc::wrong_thread if another is running it.
void require_thread(loop& owner);

/// An object that users hold handles to. It decides what losing the last one means.
class counted {
 public:
  /// A template, since a loop is complete only inside the library.
  template <std::same_as<loop> Loop>
  explicit counted(Loop& owner) noexcept : owner_(owner), user_(owner.thread.user()) {}
  counted(const counted&) = delete;
  counted& operator=(const counted&) = delete;
  virtual ~counted() = default;

  [[nodiscard]] loop& owner() const noexcept { return owner_; }

 private:
  friend class handle;
  virtual void on_last_handle() noexcept = 0;

  loop& owner_;
  const std::atomic<std::uint64_t>& user_;  // The number of the loop's thread.
  std::size_t handles_ = 0;
};

[[noreturn]] void throw_code(std::error_code code);
[[noreturn]] void throw_null_handle(const char* kind);
/// Returns them, or throws errc::bytes_on_gpu.
std::span<const std::byte> for_the_cpu(std::span<const std::byte> bytes);

class handle {
 public:
  handle() = default;
  explicit handle(counted* object) noexcept : object_(object) {
    if (object_) ++object_->handles_;
  }
  handle(const handle& other) noexcept : handle(other.object_) {}
  handle(handle&& other) noexcept : object_(std::exchange(other.object_, nullptr)) {}
  handle& operator=(handle other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~handle() {
    if (object_ && --object_->handles_ == 0) object_->on_last_handle();
  }

  explicit operator bool() const noexcept { return object_ != nullptr; }
  bool operator==(const handle&) const = default;

  template <class T>
  [[nodiscard]] T& as() const noexcept {
    return static_cast<T&>(*object_);
  }

  /// For what any thread may ask of it. Throws errc::null_handle, naming `kind`.
  [[nodiscard, gnu::always_inline]] counted& on_any_thread(const char* kind) const {
    if (!object_) throw_null_handle(kind);
    return *object_;
  }

  /// Throws errc::wrong_thread too.
  [[nodiscard, gnu::always_inline]] counted& checked(const char* kind) const {
    counted& object = on_any_thread(kind);
    if (object.user_.load(std::memory_order_relaxed) != thread_number) [[unlikely]] {
      require_thread(object.owner_);
    }
    return object;
  }

 private:
  counted* object_ = nullptr;
};

}  // namespace cofab::detail
