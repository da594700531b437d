#pragma once

namespace boost::asio {}
namespace asio = boost::asio;  // NOLINT(misc-unused-alias-decls)
