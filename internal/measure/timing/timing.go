// Package timing is the method of bench/peers/method.h in Go, for `rankmesh
// bench` and the programs that it is compared with.
package timing

import (
	"fmt"
	"math"
	"os"
	"slices"
	"strconv"
	"time"
)

const (
	warmUps      = 3 // unrecorded rounds, which also size the loop
	rounds       = 7
	roundSeconds = 0.05

	// LimitVariable, if set, holds the seconds to spend on one figure. Rounds
	// are then a tenth as long, and slow calls get fewer of them. It is a variable
	// so that the peers' programs and an older release's command can share it.
	LimitVariable = "BENCH_SECONDS"
)

// Measure returns the seconds per call: the median over rounds of the slowest
// rank's mean over back-to-back calls. slowest returns the largest of all
// ranks' values, so it is also the barrier before a round.
func Measure(call func() error, slowest func(float64) (float64, error)) (float64, error) {
	seconds, err := MeasureInTurn([]func() error{call}, slowest)
	if err != nil {
		return 0, err
	}
	return seconds[0], nil
}

// MeasureInTurn is Measure for calls that are to be compared. They take their
// rounds in turn, so that a machine whose speed drifts treats all alike.
func MeasureInTurn(calls []func() error, slowest func(float64) (float64, error)) ([]float64, error) {
	perRound, limit := roundSeconds, math.Inf(1)
	if text := os.Getenv(LimitVariable); text != "" {
		seconds, err := strconv.ParseFloat(text, 64)
		if err != nil || !(seconds > 0 && seconds <= 3600) {
			return nil, fmt.Errorf("%s is %q; want a number of seconds above 0 and up to 3600, such as 0.1", LimitVariable, text)
		}
		perRound, limit = seconds/(warmUps+rounds), seconds*float64(len(calls))
	}
	recorded := make([][]float64, len(calls))
	repeats := slices.Repeat([]int{1}, len(calls))
	// phase takes up to count rounds. All ranks see the same times, so they stop together.
	phase := func(count int, limit float64, use func(call int, each float64)) error {
		for spent := 0.0; count > 0 && spent < limit; count-- {
			for i, call := range calls {
				each, err := timeRound(call, repeats[i], slowest)
				if err != nil {
					return err
				}
				spent += each * float64(repeats[i])
				use(i, each)
			}
		}
		return nil
	}
	if err := phase(warmUps, limit/4, func(i int, each float64) { repeats[i] = int(perRound/max(each, 1e-9)) + 1 }); err != nil {
		return nil, err
	}
	if err := phase(rounds, limit, func(i int, each float64) { recorded[i] = append(recorded[i], each) }); err != nil {
		return nil, err
	}
	seconds := make([]float64, len(calls))
	for i := range seconds {
		seconds[i] = Median(recorded[i])
	}
	return seconds, nil
}

func timeRound(call func() error, repeats int, slowest func(float64) (float64, error)) (float64, error) {
	if _, err := slowest(0); err != nil {
		return 0, err
	}
	start := time.Now()
	for range repeats {
		if err := call(); err != nil {
			return 0, err
		}
	}
	return slowest(time.Since(start).Seconds() / float64(repeats))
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
