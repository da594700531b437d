// Calls to named handlers, over sessions.
#pragma once

#include <cofab/rpc/call.hpp>
#include <cofab/rpc/call_options.hpp>
#include <cofab/rpc/channel.hpp>
#include <cofab/rpc/client.hpp>
#include <cofab/rpc/codec.hpp>
#include <cofab/rpc/loan.hpp>
#include <cofab/rpc/method.hpp>
#include <cofab/rpc/observe.hpp>
#include <cofab/rpc/reader.hpp>
#include <cofab/rpc/server.hpp>
#include <cofab/rpc/server_group.hpp>
#include <cofab/rpc/status.hpp>
