#define FORERUN_LANES 16
#define FORERUN_VNNI 1
#include "../kernels.h"
