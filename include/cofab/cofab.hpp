// Everything a cofab program needs, Asio included. It leaves out <cofab/task.hpp>, whose names are common ones, and
// <cofab/prometheus.hpp>, which needs another library.
#pragma once

#include <cofab/detail/asio.hpp>

#if COFAB_BOOST_ASIO
#include <boost/asio.hpp>
#else
#include <asio.hpp>
#endif

#include <cofab/error.hpp>
#include <cofab/listener.hpp>
#include <cofab/log.hpp>
#include <cofab/mesh.hpp>
#include <cofab/message.hpp>
#include <cofab/offload.hpp>
#include <cofab/options.hpp>
#include <cofab/pool.hpp>
#include <cofab/region.hpp>
#include <cofab/remote_region.hpp>
#include <cofab/rpc.hpp>
#include <cofab/runtime.hpp>
#include <cofab/runtime_group.hpp>
#include <cofab/session.hpp>
#include <cofab/stats.hpp>
#include <cofab/stream.hpp>
#include <cofab/within.hpp>
