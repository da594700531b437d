// cofab._native: a runtime's options and figures, and how a failure reaches Python.
#include <nanobind/stl/chrono.h>

#include <cofab/rpc/status.hpp>

#include "bindings.hpp"
#include "cli/tool.hpp"
#include "event_loop.hpp"
#include "memory.hpp"
#include "session.hpp"

namespace cofab::python {
namespace {

// Beside the numbers of `errc`, as in _errors.py.
enum other_code : std::int8_t { unknown_code = 0, end_of_session = -1, cancelled = -2 };

int number_of(std::error_code code) {
  if (code.category() == error_category()) return code.value();
  if (code == errc::invalid_argument) return static_cast<int>(errc::invalid_argument);
  if (code == asio::error::eof) return end_of_session;
  return code == asio::error::operation_aborted ? cancelled : unknown_code;
}

int errno_of(std::error_code code) {
  const std::error_condition portable = code.default_error_condition();
  return portable.category() == std::generic_category() ? portable.value() : 0;
}

template <class... Args>
void raise_from(const char* maker, Args&&... args) {
  try {
    const nb::object made = nb::module_::import_("cofab._errors").attr(maker)(std::forward<Args>(args)...);
    PyErr_SetObject(made.type().ptr(), made.ptr());
  } catch (nb::python_error& failure) {
    failure.restore();
  }
}

void raise_native(const std::system_error& thrown) {
  raise_from("native_error", number_of(thrown.code()), errno_of(thrown.code()), to_python(std::string(thrown.what())));
}

void translate(const std::exception_ptr& failure, void* /*unused*/) {
  try {
    std::rethrow_exception(failure);
  } catch (const rpc::status& thrown) {
    // A result that is too large raises the same error, whether the library or the handler's binding refused it.
    if (thrown.code() == errc::message_too_large) return raise_native(thrown);
    const std::error_code cause = thrown.cause();
    const nb::object number = cause.category() == rpc::status_category() ? nb::cast(cause.value()) : nb::none();
    raise_from("handler_error", to_python(std::string(thrown.text())), number, errno_of(thrown.code()));
  } catch (const std::system_error& thrown) {
    raise_native(thrown);
  }
}

template <class Byte>
std::vector<Byte> contents_of(const nb::bytes& given) {
  const auto* const first = static_cast<const Byte*>(given.data());
  return {first, first + given.size()};
}

int run_tool(const nb::list& arguments) {
  std::vector<const char*> words{"cofab"};
  for (const nb::handle next : arguments) words.push_back(nb::cast<nb::bytes>(next).c_str());
  return cli::run_tool(static_cast<int>(words.size()), words.data());
}

void bind_runtime(nb::module_& module) {
  nb::class_<options>(module, "Options")
      .def(nb::init<>())
      .def_rw("provider", &options::provider)
      .def_rw("nics", &options::nics)
      .def_rw("spin", &options::spin)
      .def_rw("connect_timeout", &options::connect_timeout)
      .def_rw("peer_timeout", &options::peer_timeout)
      .def_rw("cancel_grace", &options::cancel_grace)
      .def_rw("max_message_size", &options::max_message_size)
      .def_rw("max_sessions", &options::max_sessions)
      .def_rw("max_handshakes", &options::max_handshakes)
      .def_rw("max_pinned_bytes", &options::max_pinned_bytes)
      .def_rw("max_received_bytes", &options::max_received_bytes)
      .def_rw("trust_network", &options::trust_network)
      .def_rw("native_atomics", &options::native_atomics)
      .def_rw("same_host", &options::same_host)
      .def_rw("max_rails", &options::max_rails)
      .def_rw("traffic_class", &options::traffic_class)
      .def_rw("max_staging_bytes", &options::max_staging_bytes)
      .def_rw("gpu_direct", &options::gpu_direct)
      .def("set_endpoints", [](options& self, std::uint8_t kind) { self.endpoints = endpoint_kind{kind}; })
      .def("set_event_loop", [](options& self, std::uint8_t kind) { self.event_loop = event_loop_kind{kind}; })
      .def("set_secret",
           [](options& self, const nb::bytes& given) { self.secret.emplace(given.c_str(), given.size()); })
      .def("set_auth_key",
           [](options& self, const nb::bytes& given) { self.auth_key = contents_of<std::byte>(given); });

  module.def("open_runtime", [](const handle& launched, const options& settings, bool only_waiters_spin) {
    return on_engine(launched, [=](const operation_ptr& op) {
      op->succeed_with([&] { op->home().open(settings, only_waiters_spin); });
    });
  });
  module.def("runtime_stats", [](const handle& on) {
    return ask_runtime(on, [](const runtime& owner, engine& /*home*/) {
      return converted{[stats = owner.stats()] { return statistics_by_name(stats); }};
    });
  });
}

}  // namespace
}  // namespace cofab::python

NB_MODULE(_native, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace cofab::python;
  nb::set_leak_warnings(false);  // What the fabric can reach at exit is left alone on purpose.
  nb::register_exception_translator(&translate);
  module.attr("version") = COFAB_VERSION;
  module.def("run_tool", &run_tool);
  bind_process(module);
  bind_engine(module);
  bind_operations(module);
  bind_event_loops(module);
  bind_runtime(module);
  bind_memory(module);
  bind_sessions(module);
  bind_callers(module);
  bind_servers(module);
  bind_mesh(module);
}
