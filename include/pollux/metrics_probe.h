/*
 * USDT probes, of the provider "pollux". Each is one no-op instruction until a tracer attaches.
 * docs/diagnosis.md lists them; their arguments are part of the interface.
 */
#pragma once

#if __has_include(<sys/sdt.h>) && !defined(__clang_analyzer__)
#define SDT_USE_VARIADIC
#include <sys/sdt.h>
#define PLX_PROBE(name, ...) STAP_PROBEV(pollux, name, __VA_ARGS__)
#else
static inline void plx_probe_nothing(int unused, ...)
{
}
#define PLX_PROBE(name, ...) plx_probe_nothing(0, __VA_ARGS__)
#endif
