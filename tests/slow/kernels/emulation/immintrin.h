// Stands in for the compiler's header, so that SIMDe runs the instructions that this CPU lacks.
#pragma once

#include_next <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
