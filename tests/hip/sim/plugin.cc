#include "kernels/hip/backend.h"
#include "kernels/plugin/export.h"

QMM_EXPORT_BACKEND("hip-sim", qmm::hip::CreateBackend, "device", "tile")
