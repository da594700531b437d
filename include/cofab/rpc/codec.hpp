// How arguments and results become bytes.
#pragma once

#include <cofab/detail/composite_codec.hpp>
#include <cofab/rpc/basic_codec.hpp>
