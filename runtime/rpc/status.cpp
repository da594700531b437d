#include <future>
#include <ios>
#include <map>
#include <mutex>

#include <cofab/detail/operation.hpp>

#include "rpc/outcomes.hpp"
#include "support/internals.hpp"
#include "support/log.hpp"
#include "support/random.hpp"
#include "support/special_codes.hpp"

namespace cofab::rpc {
namespace detail {
namespace {

class plain_numbers final : public std::error_category {
 public:
  [[nodiscard]] const char* name() const noexcept override { return "cofab.status"; }
  [[nodiscard]] std::string message(int value) const override { return fmt::format("status {}", value); }
};

/// A category's address means nothing in another process, so it travels as its name.
class category_names {
 public:
  static category_names& instance() {
    static auto* const only = new category_names;  // Never destroyed, so that calls may fail at exit.
    return *only;
  }

  void add(const std::error_category& category) {
    const std::scoped_lock lock(mutex_);
    known_.insert_or_assign(category.name(), &category);
  }

  const std::error_category& find(std::string_view name) {
    const std::scoped_lock lock(mutex_);
    const auto found = known_.find(name);
    return found == known_.end() ? status_category() : *found->second;
  }

 private:
  category_names() {
    for (const std::error_category* next : {&std::generic_category(), &std::system_category(), &std::future_category(),
                                            &std::iostream_category(), &error_category(), &handler_errno_category()})
      add(*next);
    for (const auto* next : {&asio::error::get_system_category(), &asio::error::get_misc_category(),
                             &asio::error::get_netdb_category(), &asio::error::get_addrinfo_category()})
      add(*next);
  }

  std::mutex mutex_;
  std::map<std::string, const std::error_category*, std::less<>> known_;
};

bool is_errno(std::error_code code) noexcept {
  return code && (code.category() == std::generic_category() || code.category() == std::system_category() ||
                  code.category() == static_cast<const std::error_category&>(asio::error::get_system_category()));
}

// Only a status keeps a code of cofab's own, so that a failure further on is never taken for one of this call.
outcome from_handler(failure what) {
  std::error_code code = errc::call_failed;
  if (what.from == failure::origin::status) {
    if (what.cause) code = what.cause;
  } else if (is_errno(what.cause)) {
    code = {what.cause.value(), handler_errno_category()};
  }
  return internals::make<outcome>(code, std::make_shared<const failure>(std::move(what)));
}

outcome from_server(std::error_code code, std::string_view meaning, std::string_view text) {
  return failed(code, text.empty() ? std::string(meaning) : fmt::format("{}: {:?}", meaning, text));
}

outcome from_server(std::error_code code, std::string_view text) { return from_server(code, code.message(), text); }

}  // namespace

outcome failed(std::error_code code, std::string text) {
  return internals::make<outcome>(code,
                                  text.empty() ? nullptr : std::make_shared<const failure>(failure{std::move(text)}));
}

std::string text_of_exception() {
  try {
    throw;
  } catch (const std::exception& thrown) {
    return thrown.what();
  } catch (...) {
    return "it threw something that is not a std::exception";
  }
}

outcome thrown_by_handler() {
  try {
    throw;
  } catch (const status& thrown) {
    return internals::make<outcome>(thrown.code(), internals::core(thrown));
  } catch (const std::exception& thrown) {
    const std::optional<std::error_code> code = code_of(thrown);
    if (code) register_category(code->category());
    return from_handler({thrown.what(), code.value_or(std::error_code()), failure::origin::exception});
  } catch (...) {
    return from_handler({text_of_exception(), {}, failure::origin::exception});
  }
}

outcome disclosed(const outcome& thrown, std::string_view method, std::string_view caller) {
  const failure& what = *internals::core(thrown);
  if (what.from == failure::origin::status) return thrown;
  const std::string reference = fmt::format("reference {:016x}", random_value<std::uint64_t>());
  log(log_level::warning, "a call of {:?} from {} failed, {}: {:?}", method, caller, reference,
      std::string_view(what.text).substr(0, wire::max_error_text));
  const std::string cause =
      is_errno(what.cause) || what.cause.category() == error_category() ? what.cause.message() + "; " : "";
  return from_handler({fmt::format("{}see {} in the server's log", cause, reference), what.cause, what.from});
}

std::string text_of(const signature& types) {
  const auto text = [](const description* part) { return part ? std::string_view(part->text) : "anything"; };
  const bool yields = types.item && types.item != &no_items();
  return fmt::format("{} -> {}{}", text(types.argument), yields ? types.item->text + " ..., " : "", text(types.result));
}

output encode_failure(std::uint64_t id, const outcome& thrown) {
  const failure& what = *internals::core(thrown);
  if (!what.cause && what.from != failure::origin::status) return wire::failure(id, wire::status::failed, what.text);
  return wire::failure(
      id, {what.from == failure::origin::status, what.cause.value(), what.cause.category().name(), what.text});
}

outcome decode_failure(wire::status status, std::span<const std::byte> body) {
  const std::string_view text(reinterpret_cast<const char*>(body.data()), body.size());
  switch (status) {
    case wire::status::coded: {
      const wire::coded_error what = wire::parse_coded(body);
      return from_handler({std::string(what.text),
                           {what.value, category_names::instance().find(what.category)},
                           what.is_status ? failure::origin::status : failure::origin::exception});
    }
    case wire::status::unknown_method: return from_server(errc::unknown_method, text);
    case wire::status::invalid_argument: return from_server(errc::invalid_encoding, text);
    case wire::status::draining:
    case wire::status::rest_refused: return from_server(errc::server_draining, text);
    case wire::status::result_too_large: return from_server(errc::message_too_large, "the reply is too large", text);
    case wire::status::expired: return from_server(errc::timed_out, "timed out at the server", text);
    case wire::status::stopped: return from_server(end_of_session(), "the server closed while the handler ran", text);
    case wire::status::other_types: return from_server(errc::invalid_encoding, "the handler has other types", text);
    case wire::status::call_too_large: return from_server(errc::message_too_large, "the call is too large", text);
    default: return from_handler({std::string(text), {}, failure::origin::exception});
  }
}

}  // namespace detail

const std::error_category& status_category() noexcept {
  static const auto* const only = new detail::plain_numbers;  // NOLINT(bugprone-unhandled-exception-at-new)
  return *only;
}

void register_category(const std::error_category& category) { detail::category_names::instance().add(category); }

status::status(std::error_code code, const std::string& text)
    : error(code ? code : errc::call_failed, text),
      core_(std::make_shared<const detail::failure>(detail::failure{text, code, detail::failure::origin::status})) {
  register_category(code.category());
}

std::string outcome::message() const {
  if (!core_) return code_ == detail::cancelled() ? "the call was cancelled" : code_.message();
  if (core_->from == detail::failure::origin::runtime) return core_->text;
  return core_->text.empty() ? "the handler failed" : fmt::format("the handler failed: {:?}", core_->text);
}

std::exception_ptr outcome::make_exception() const {
  if (!core_ || core_->from == detail::failure::origin::runtime)
    return std::make_exception_ptr(error(code_, message()));
  return std::make_exception_ptr(detail::internals::make<status>(code_, message(), core_));
}

}  // namespace cofab::rpc
