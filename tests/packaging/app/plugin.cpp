// Gives up a connect while its name is being looked up, and leaves nothing behind but that lookup.
#include <cofab/cofab.hpp>

extern "C" [[gnu::visibility("default")]] void give_up_a_connect(void (*until_looking_up)()) {
  asio::io_context io{1};
  const cofab::runtime runtime(io);
  runtime.async_connect("localhost:1", [](std::error_code /*result*/, const cofab::session& /*made*/) {});
  until_looking_up();
}
