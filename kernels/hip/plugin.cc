#include "kernels/hip/backend.h"
#include "kernels/plugin/export.h"

QMM_EXPORT_BACKEND("hip", qmm::hip::CreateBackend, "device", "tile")
