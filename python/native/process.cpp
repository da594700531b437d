#include "process.hpp"

#include <nanobind/stl/string.h>

#include <unistd.h>

#include <cofab/error.hpp>

#include "support/log.hpp"

namespace cofab::python {
namespace {

constexpr std::size_t largest_copied = 4096;
// Lines wait until an event loop runs, which may be never. Warnings have room beyond the rest.
constexpr std::size_t most_lines = 1024;
constexpr std::size_t most_warnings = 4096;

struct log_line {
  log_level level;
  std::string text;
};

struct process_mail {
  mailbox<std::unique_ptr<Py_buffer>> returned;
  mailbox<log_line> lines;
  birth born;
};

// Made under the GIL before any native thread needs it, and never destroyed.
std::atomic<process_mail*> latest_mail = nullptr;

/// Null until this process has made its own: a forked child must not take its parent's.
process_mail* existing_mail() noexcept {
  process_mail* const latest = latest_mail;
  return latest && !latest->born.inherited() ? latest : nullptr;
}

process_mail& mail() {
  if (!existing_mail()) latest_mail = new process_mail;
  return *latest_mail;
}

void release_all(process_mail& from) noexcept {
  for (const auto& view : from.returned.take()) PyBuffer_Release(view.get());
}

void queue_line(log_level level, std::string_view text) {
  process_mail* const to = existing_mail();
  if (to && to->lines.size() < (level == log_level::warning ? most_warnings : most_lines))
    to->lines.put({level, std::string(text)});
}

/// What a memoryview from cofab is a view of.
struct buffer_owner {
  std::span<std::byte> bytes;
  bool readonly;
  per_process<std::shared_ptr<void>> owner;
};

int export_buffer(PyObject* self, Py_buffer* view, int flags) {
  static std::byte nothing{};
  const buffer_owner& source = *nb::inst_ptr<buffer_owner>(self);
  return PyBuffer_FillInfo(view, self, source.bytes.empty() ? &nothing : source.bytes.data(),
                           static_cast<Py_ssize_t>(source.bytes.size()), source.readonly ? 1 : 0, flags);
}

}  // namespace

void birth::require_own() const {
  if (inherited()) {
    throw error(errc::process_changed,
                "this object belongs to the process from which this one was forked: make a new cofab.Runtime here");
  }
}

detail::unique_fd open_eventfd(int flags) {
  detail::unique_fd made(::eventfd(0, EFD_CLOEXEC | flags));
  if (!made) throw std::system_error(errc::out_of_resources);
  return made;
}

void release_returned() noexcept {
  if (process_mail* const from = existing_mail(); from && from->returned.size() != 0) release_all(*from);
}

// Before Python 3.14, a daemon thread that asks for the GIL during finalisation is ended by unwinding its stack, which
// nanobind's noexcept frames would turn into an abort. So such a thread sleeps for good, as it does from 3.14 on.
void retake_gil(PyThreadState* own) noexcept {
  try {
    PyEval_RestoreThread(own);
  } catch (...) {
    for (;;) ::pause();
  }
}

kept_bytes borrow(nb::handle exporter) {
  process_mail& home = mail();
  auto view = std::make_unique<Py_buffer>();
  if (PyObject_GetBuffer(exporter.ptr(), view.get(), PyBUF_C_CONTIGUOUS) != 0) throw nb::python_error();
  const std::span bytes(static_cast<std::byte*>(view->buf), static_cast<std::size_t>(view->len));
  const auto hand_back = [&home](Py_buffer* done) { home.returned.put(std::unique_ptr<Py_buffer>(done)); };
  return {bytes, std::shared_ptr<Py_buffer>(view.release(), hand_back)};
}

kept_bytes copy_of(std::span<const std::byte> bytes) {
  auto copy = std::make_shared<std::vector<std::byte>>(bytes.begin(), bytes.end());
  return {*copy, std::move(copy)};
}

kept_bytes borrow_or_copy(nb::handle exporter) {
  const exported_bytes source(exporter);
  return source.bytes().size() <= largest_copied ? copy_of(source.bytes()) : borrow(exporter);
}

kept_bytes snapshot(nb::handle exporter) {
  const exported_bytes source(exporter);
  if (source.bytes().size() <= largest_copied) return copy_of(source.bytes());
  const nb::object base = PyMemoryView_Check(exporter.ptr()) ? nb::getattr(exporter, "obj") : nb::borrow(exporter);
  return PyBytes_CheckExact(base.ptr()) ? borrow(exporter) : copy_of(source.bytes());
}

nb::object to_python(kept_bytes&& kept, bool readonly) {
  const nb::object owner = nb::cast(buffer_owner{kept.bytes, readonly, per_process(std::move(kept.owner))});
  PyObject* const view = PyMemoryView_FromObject(owner.ptr());
  if (!view) throw nb::python_error();
  return nb::steal(view);
}

nb::object to_python(std::string&& text) {
  PyObject* const decoded = PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "replace");
  if (!decoded) throw nb::python_error();
  return nb::steal(decoded);
}

void print_warnings() noexcept {
  set_log_sink({});
  process_mail* const from = existing_mail();
  if (!from) return;
  for (const log_line& next : from->lines.take()) {
    if (next.level == log_level::warning) detail::write_log(next.level, next.text);
  }
}

void bind_process(nb::module_& module) {
  static const std::array<PyType_Slot, 2> slots{{{Py_bf_getbuffer, reinterpret_cast<void*>(&export_buffer)}, {}}};
  const nb::class_<buffer_owner> owner_type(module, "BufferOwner", nb::type_slots(slots.data()),
                                            nb::is_weak_referenceable());
  // A view of the same bytes whose `obj` lives exactly as long as it and its exports do.
  module.def("own_view",
             [](nb::handle view) { return to_python(borrow(view), nb::cast<bool>(view.attr("readonly"))); });

  module.def("capture_log", [](bool every_level) {
    mail();
    set_log_sink(&queue_line);
    if (every_level) set_log_level(log_level::debug);
  });
  module.def("log_fd", [] { return mail().lines.fd(); });
  module.def("has_log", [] { return mail().lines.size() != 0; });
  module.def("take_log", [] {
    nb::list lines;
    for (log_line& next : mail().lines.take())
      lines.append(nb::make_tuple(static_cast<int>(next.level), to_python(std::move(next.text))));
    return lines;
  });
  module.def("returned_fd", [] { return mail().returned.fd(); });
  module.def("take_returned", [] { release_all(mail()); });
}

}  // namespace cofab::python
