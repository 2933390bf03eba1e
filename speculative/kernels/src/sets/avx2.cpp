#define FORERUN_LANES 8
#define FORERUN_VNNI 0
#include "../kernels.h"
