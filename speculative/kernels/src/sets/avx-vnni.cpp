#define FORERUN_LANES 8
#define FORERUN_VNNI 1
#include "../kernels.h"
