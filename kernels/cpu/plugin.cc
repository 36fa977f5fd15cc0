#include "kernels/cpu/backend.h"
#include "kernels/plugin/export.h"

QMM_EXPORT_BACKEND("cpu", qmm::cpu::CreateBackend, "simd", "threads")
