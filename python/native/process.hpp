// What belongs to the whole process: forks, and the ways from native threads back to the interpreter.
#pragma once

#include <nanobind/nanobind.h>

#include <sys/eventfd.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "support/process_origin.hpp"
#include "support/unique_fd.hpp"

namespace cofab::python {

namespace nb = nanobind;

/// Tells an object whether this process made it, or inherited it through a fork.
struct birth : detail::process_origin {
  /// Throws errc::process_changed if it was inherited.
  void require_own() const;
};

void retake_gil(PyThreadState* own) noexcept;

template <class Block>
void without_gil(Block block) noexcept {
  PyThreadState* const own = PyEval_SaveThread();
  block();
  retake_gil(own);
}

/// Releases the Python objects that native code has let go of. Needs the GIL.
void release_returned() noexcept;

/// A value that a Python object owns. A forked child leaks it, since its locks and devices are the parent's.
template <class T>
class per_process {
 public:
  explicit per_process(T value = {}) : value_(std::move(value)) {}
  per_process(per_process&& other) noexcept : value_(std::move(other.value_)), born_(other.born_) {}
  ~per_process() {
    if (born_.inherited()) return;
    value_.~T();
    release_returned();
  }

  [[nodiscard]] bool inherited() const noexcept { return born_.inherited(); }
  T& get() {
    born_.require_own();
    return value_;
  }

 private:
  union {
    T value_;
  };
  birth born_;
};

detail::unique_fd open_eventfd(int flags);

/// A queue from any thread to the interpreter. Its descriptor is readable while it holds something unattended.
template <class T>
class mailbox {
 public:
  [[nodiscard]] int fd() const noexcept { return bell_.get(); }
  [[nodiscard]] std::size_t size() const noexcept { return size_; }

  void put(T item) {
    std::unique_lock lock(mutex_);
    items_.push_back(std::move(item));
    const bool first = size_++ == 0 && !attended_;
    lock.unlock();
    if (first) ::eventfd_write(fd(), 1);
  }

  std::vector<T> take() noexcept {
    eventfd_t rings = 0;
    ::eventfd_read(fd(), &rings);
    return leave();
  }

  /// Its reader watches `size` between these two, which spares it the descriptor's system calls.
  void attend() noexcept {
    const std::scoped_lock lock(mutex_);
    attended_ = true;
  }
  std::vector<T> leave() noexcept {
    const std::scoped_lock lock(mutex_);
    attended_ = false;
    size_ = 0;
    return std::exchange(items_, {});
  }

 private:
  detail::unique_fd bell_ = open_eventfd(EFD_NONBLOCK);
  std::mutex mutex_;
  std::vector<T> items_;
  std::atomic<std::size_t> size_ = 0;
  bool attended_ = false;
};

/// The bytes of a contiguous buffer, for as long as this lives. Needs the GIL throughout.
class exported_bytes {
 public:
  explicit exported_bytes(nb::handle exporter) {
    if (PyObject_GetBuffer(exporter.ptr(), &view_, PyBUF_C_CONTIGUOUS) != 0) throw nb::python_error();
  }
  exported_bytes(const exported_bytes&) = delete;
  exported_bytes& operator=(const exported_bytes&) = delete;
  ~exported_bytes() { PyBuffer_Release(&view_); }

  [[nodiscard]] std::span<const std::byte> bytes() const noexcept {
    return {static_cast<const std::byte*>(view_.buf), static_cast<std::size_t>(view_.len)};
  }

 private:
  Py_buffer view_{};
};

/// Bytes, and whatever keeps them where they are. Any thread may drop it.
struct kept_bytes {
  std::span<std::byte> bytes;
  std::shared_ptr<void> owner;
};

/// Holds a contiguous buffer's export, so that its object can be neither freed nor resized.
kept_bytes borrow(nb::handle exporter);
kept_bytes copy_of(std::span<const std::byte> bytes);
/// Copies a few bytes, which costs less than handing their object back.
kept_bytes borrow_or_copy(nb::handle exporter);
/// What the buffer holds now, for a native thread to read later. It copies all but a `bytes`, which cannot change.
kept_bytes snapshot(nb::handle exporter);

/// A memoryview of the bytes, which keeps their owner.
nb::object to_python(kept_bytes&& kept, bool readonly = false);

template <class Owner>
kept_bytes keep(Owner owner) {
  auto kept = std::make_shared<Owner>(std::move(owner));
  const auto bytes = kept->bytes();
  return {{const_cast<std::byte*>(bytes.data()), bytes.size()}, std::move(kept)};
}

/// Text that may not be UTF-8, as a peer's may not.
nb::object to_python(std::string&& text);

/// Writes the warnings that no event loop has taken to standard error.
void print_warnings() noexcept;

void bind_process(nb::module_& module);

}  // namespace cofab::python
