// What every process under the stand-in shares, through a mapped file. state.py mirrors it.
#pragma once
#include "functions.h"  // Generated: an enum with F_<name> for each function, and FUNCTIONS.

enum { WORKS, FAILS, CRASHES, HANGS };

typedef struct {
  long calls;
  long fault;     // What the function does from call number `fault_at` on...
  long fault_at;  // ...for `fault_count` calls.
  long fault_count;
} Function;

typedef struct {
  long engines, av1;
  long contexts;            // Processes that have retained the primary context.
  long decoders;            // Alive now.
  long bytes, peak_bytes;   // Of surfaces and allocations.
  long default_stream_uses;
  long stalled;             // Threads that hang in a call now.
  Function functions[FUNCTIONS];
} State;
