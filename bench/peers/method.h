/* The timing method that every peer's benchmark shares.
 *
 * "bytes" is what one rank holds when the call ends: the whole vector for
 * allreduce, the sum of the received blocks for the others (for alltoallv, the
 * mean over ranks). A figure is the median of ROUNDS rounds; a round is the
 * slowest rank's mean over back-to-back calls that follow a barrier.
 * internal/measure/timing is the same method in Go. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { ROUNDS = 7 };
static const double ROUND_SECONDS = 0.05;

static double now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec + t.tv_nsec * 1e-9;
}

static int ascending(const void *a, const void *b) {
  double x = *(const double *)a, y = *(const double *)b;
  return (x > y) - (x < y);
}

/* Elements that rank src sends to rank dst in alltoallv: 0.5, 1 or 1.5 times an even share. */
static size_t skewed(size_t elements, int ranks, int src, int dst) {
  return elements / ranks * (1 + (src + 2 * dst) % 3) / 2;
}

static void check(int ok, const char *op) {
  if (!ok) {
    fprintf(stderr, "%s gave a wrong result\n", op);
    exit(1);
  }
}

/* Microseconds per call. slowest() returns the largest value over all ranks, so it is also the barrier. */
static double measure(void (*call)(void), double (*slowest)(double)) {
  double rounds[ROUNDS];
  long calls = 1;
  for (int r = -3; r < ROUNDS; r++) { /* three unrecorded rounds warm up and size the loop */
    slowest(0);
    double start = now();
    for (long i = 0; i < calls; i++) call();
    double each = slowest((now() - start) / calls);
    if (r >= 0) rounds[r] = each;
    else calls = (long)(ROUND_SECONDS / each) + 1;
  }
  qsort(rounds, ROUNDS, sizeof *rounds, ascending);
  return rounds[ROUNDS / 2] * 1e6;
}
