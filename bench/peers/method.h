/* The timing method that every peer's benchmark shares.
 *
 * "bytes" is what one rank holds when the call ends: the whole vector for
 * allreduce, the sum of the received blocks for the others (for alltoallv, the
 * mean over ranks). A figure is the median of ROUNDS rounds; a round is the
 * slowest rank's mean over back-to-back calls that follow a barrier.
 * BENCH_SECONDS, if set, bounds the time spent on one figure.
 * internal/measure/timing is the same method in Go. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { WARM_UPS = 3, ROUNDS = 7 };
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

/* Seconds per call. slowest() returns the largest value over all ranks, so it is also the barrier. */
static double time_round(void (*call)(void), long calls, double (*slowest)(double)) {
  slowest(0);
  double start = now();
  for (long i = 0; i < calls; i++) call();
  return slowest((now() - start) / calls);
}

/* Microseconds per call. */
static double measure(void (*call)(void), double (*slowest)(double)) {
  const char *text = getenv("BENCH_SECONDS");
  double limit = text && atof(text) > 0 ? atof(text) : INFINITY;
  double per_round = isinf(limit) ? ROUND_SECONDS : limit / (WARM_UPS + ROUNDS), rounds[ROUNDS], spent = 0;
  long calls = 1;
  for (int r = 0; r < WARM_UPS && spent < limit / 4; r++) { /* they also size the loop */
    double each = time_round(call, calls, slowest);
    spent += each * calls;
    calls = (long)(per_round / each) + 1;
  }
  int n = 0;
  for (spent = 0; n < ROUNDS && spent < limit; n++) {
    rounds[n] = time_round(call, calls, slowest);
    spent += rounds[n] * calls;
  }
  qsort(rounds, n, sizeof *rounds, ascending);
  return (rounds[(n - 1) / 2] + rounds[n / 2]) / 2 * 1e6;
}
