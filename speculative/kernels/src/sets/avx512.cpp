#define FORERUN_LANES 16
#define FORERUN_VNNI 0
#include "../kernels.h"
