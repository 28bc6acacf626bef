/* Atomics of 16 bytes. They have a file of their own, so that only a program that uses them needs -latomic. */
#include "atomics.h"

#ifdef __clang__
#pragma clang diagnostic ignored "-Watomic-alignment"
#endif

ATOMICS(128, unsigned __int128)
