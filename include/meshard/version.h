/* For C and C++. The build reads its version from here. */
#ifndef MESHARD_VERSION_H
#define MESHARD_VERSION_H

#define MESHARD_VERSION_MAJOR 1
#define MESHARD_VERSION_MINOR 1
#define MESHARD_VERSION_PATCH 0

/* Marks what the shared library exports. */
#define MESHARD_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* Of the library that is running, as "1.1.0". */
MESHARD_API const char* meshard_version(void);

#ifdef __cplusplus
}
#endif

#endif
