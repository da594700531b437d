// The error code that handlers get, and the exception that carries one: those of the Asio in use.
#pragma once

#include <system_error>

#include <cofab/detail/build_config.hpp>

#if COFAB_BOOST_ASIO
#include <boost/system/system_error.hpp>
#endif

namespace cofab::detail {

#if COFAB_BOOST_ASIO
using asio_code = boost::system::error_code;
using asio_exception = boost::system::system_error;

asio_code for_asio(std::error_code code) noexcept;
#else
using asio_code = std::error_code;
using asio_exception = std::system_error;

inline asio_code for_asio(std::error_code code) noexcept { return code; }
#endif

}  // namespace cofab::detail
