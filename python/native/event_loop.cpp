#include "event_loop.hpp"

#include <algorithm>

namespace cofab::python {
namespace {

// What polling adds to a pass of the event loop, and so to the wait of its other tasks, timers and sockets.
constexpr std::chrono::microseconds polling_slice{10};

operation_ptr if_pending(const std::weak_ptr<operation>& known) noexcept {
  operation_ptr op = known.lock();
  return op && !op->done() ? op : nullptr;
}

}  // namespace

bool event_loop_mail::start(const operation_ptr& op, std::uint64_t token) {
  if (!op->is_brief()) {
    op->start(ended_, token);
    return false;
  }
  const auto now = steady_clock::now();
  while (!awaited_.empty() && (awaited_.front().until < now || awaited_.front().op.expired())) awaited_.pop_front();
  awaited_.push_back({op, op->poll_from(now)});
  op->start(ended_, token);
  return op->home().is_lent();
}

bool event_loop_mail::should_poll() const noexcept {
  return std::ranges::any_of(awaited_, [](const awaited& next) {
    const operation_ptr op = if_pending(next.op);
    return op && op->home().is_lent();
  });
}

std::vector<std::uint64_t> event_loop_mail::poll() {
  struct polled_engine {
    std::shared_ptr<engine> home;
    steady_clock::time_point until;
  };
  std::vector<polled_engine> engines;
  const auto began = steady_clock::now();
  // One whose time is up gets a last poll, which hands its engine back to the native thread.
  std::erase_if(awaited_, [&](const awaited& next) {
    const operation_ptr op = if_pending(next.op);
    if (!op) return true;
    const auto known =
        std::ranges::find(engines, &op->home(), [](const polled_engine& each) { return each.home.get(); });
    if (known == engines.end()) {
      engines.push_back({op->home().shared_from_this(), next.until});
    } else {
      known->until = next.until;
    }
    return next.until < began;
  });

  ended_->attend();
  without_gil([&] {
    while (!engines.empty()) {
      std::erase_if(engines, [](const polled_engine& next) { return !next.home->poll(next.until); });
      if (ended_->size() != 0 || steady_clock::now() - began > polling_slice) break;
    }
  });
  return ended_->leave();
}

void bind_event_loops(nb::module_& module) {
  using python_mail = per_process<std::unique_ptr<event_loop_mail>>;
  nb::class_<python_mail>(module, "Mailbox")
      .def("__init__", [](python_mail* self) { new (self) python_mail(std::make_unique<event_loop_mail>()); })
      .def("fileno", [](python_mail& self) { return self.get()->fd(); })
      .def("start", [](python_mail& self, python_operation& op,
                       std::uint64_t token) { return self.get()->start(op.get(), token); })
      .def("take", [](python_mail& self) { return self.get()->take(); })
      .def("should_poll", [](python_mail& self) { return !self.inherited() && self.get()->should_poll(); })
      .def("poll", [](python_mail& self) { return self.get()->poll(); });
}

}  // namespace cofab::python
