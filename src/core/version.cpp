#include "meshard/version.h"

const char* meshard_version(void) { return MESHARD_VERSION; }
