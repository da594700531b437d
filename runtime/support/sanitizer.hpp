// g++ and clang each have their own way to say that a sanitizer is on.
#pragma once

#ifdef __SANITIZE_ADDRESS__
#define COFAB_ADDRESS_SANITIZER
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define COFAB_ADDRESS_SANITIZER
#endif
#endif
