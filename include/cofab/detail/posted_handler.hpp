#pragma once

#include <cofab/detail/handler_operation.hpp>
#include <cofab/detail/remote_waiter.hpp>

namespace cofab::detail {

/// Posts the result to the handler's executor, or to `home` if it has none.
template <class Handler>
class posted_handler final : public remote_waiter {
 public:
  posted_handler(Handler handler, const asio::any_io_executor& home)
      : handler_(std::move(handler)),
        executor_(
            asio::prefer(asio::get_associated_executor(handler_, home), asio::execution::outstanding_work.tracked)) {}

  void finish(std::error_code result) override {
    asio::post(executor_, bound_handler<Handler, std::tuple<asio_code>>{std::move(handler_), {for_asio(result)}});
  }

 private:
  Handler handler_;
  tracked_executor<asio::associated_executor_t<Handler, asio::any_io_executor>> executor_;
};

}  // namespace cofab::detail
