#pragma once

// CMakeLists.txt reads the version from here.
#define TPKIT_VERSION_MAJOR 0
#define TPKIT_VERSION_MINOR 3
#define TPKIT_VERSION_PATCH 0
