// Calls to named handlers, over sessions.
#pragma once

#include <cofab/rpc/call.hpp>
#include <cofab/rpc/client.hpp>
#include <cofab/rpc/codec.hpp>
#include <cofab/rpc/loan.hpp>
#include <cofab/rpc/server.hpp>
