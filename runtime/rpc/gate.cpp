#include "rpc/gate.hpp"

#include <asio/dispatch.hpp>
#include <asio/post.hpp>

#include "rpc/connection.hpp"

namespace cofab::rpc::detail {
namespace {

template <class Inner>
class gated_executor {
 public:
  gated_executor(Inner inner, std::shared_ptr<gate> way) noexcept : inner_(std::move(inner)), way_(std::move(way)) {}

  bool operator==(const gated_executor&) const noexcept = default;

  template <class Property>
    requires asio::can_query<const Inner&, const Property&>::value
  [[nodiscard]] decltype(auto) query(const Property& property) const noexcept {
    return asio::query(inner_, property);
  }

  template <class Property>
    requires asio::can_require<const Inner&, const Property&>::value
  [[nodiscard]] auto require(const Property& property) const {
    auto adapted = asio::require(inner_, property);
    return gated_executor<decltype(adapted)>(std::move(adapted), way_);
  }

  template <class Function>
  void execute(Function step) const {
    auto gated = [way = way_, step = std::move(step)]() mutable { way->pass(step); };
    // Older versions of Asio keep an io_context's own `execute` private.
    if (asio::query(inner_, asio::execution::blocking) == asio::execution::blocking_t::never) {
      asio::post(inner_, std::move(gated));
    } else {
      asio::dispatch(inner_, std::move(gated));
    }
  }

 private:
  Inner inner_;
  std::shared_ptr<gate> way_;
};

}  // namespace

asio::any_io_executor gate::executor(loop& owner) { return gated_executor(io_executor_of(owner), shared_from_this()); }

void gate::hold(std::function<void()> step) {
  held_.push_back(std::move(step));
  if (call && !linked()) call->server().on_gate_closed(*this);
}

void gate::release() {
  const std::shared_ptr<gate> keep_alive = shared_from_this();
  while (!held_.empty() && is_open()) {
    const std::function<void()> step = std::move(held_.front());
    held_.pop_front();
    step();
  }
  held_.empty() ? unlink() : call->server().on_gate_closed(*this);
}

void gate::abandon() noexcept {
  const std::shared_ptr<gate> keep_alive = shared_from_this();
  unlink();
  call = nullptr;
  const auto dropped = std::move(held_);
}

}  // namespace cofab::rpc::detail
