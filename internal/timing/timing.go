// Package timing is the method of bench/peers/method.h in Go, for `rankmesh
// bench` and the programs that it is compared with.
package timing

import (
	"fmt"
	"slices"
	"time"
)

const (
	warmUps      = 3 // unrecorded rounds, which also size the loop
	rounds       = 7
	roundSeconds = 0.05
)

// Measure returns the seconds per call: the median over rounds of the slowest
// rank's mean over back-to-back calls. slowest returns the largest of all
// ranks' values, so it is also the barrier before a round.
func Measure(call func() error, slowest func(float64) (float64, error)) (float64, error) {
	var recorded []float64
	calls := 1
	for round := range warmUps + rounds {
		if _, err := slowest(0); err != nil {
			return 0, err
		}
		start := time.Now()
		for range calls {
			if err := call(); err != nil {
				return 0, err
			}
		}
		each, err := slowest(time.Since(start).Seconds() / float64(calls))
		if err != nil {
			return 0, err
		}
		if round < warmUps {
			calls = int(roundSeconds/max(each, 1e-9)) + 1
		} else {
			recorded = append(recorded, each)
		}
	}
	return Median(recorded), nil
}

// Median returns the middle of values, which must not be empty.
func Median[T ~float64 | ~int64 | ~int](values []T) T {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

// Skewed returns the elements that rank source sends to rank dest in
// alltoallv: 0.5, 1 or 1.5 times an even share.
func Skewed(elements, ranks, source, dest int) int {
	return elements / ranks * (1 + (source+2*dest)%3) / 2
}

// FormatBytes writes a size exactly, in the largest unit that divides it.
func FormatBytes(n int) string {
	unit := "B"
	for _, larger := range []string{"KiB", "MiB", "GiB"} {
		if n == 0 || n%1024 != 0 {
			break
		}
		n, unit = n/1024, larger
	}
	return fmt.Sprintf("%d %s", n, unit)
}
