//go:build linux

package main

import (
	"fmt"
	"math"
	"slices"

	"gonum.org/v1/gonum/stat"
	"gonum.org/v1/gonum/stat/distuv"
)

const confidence = 0.95

// A ratio is how many times as fast as a library rankmesh is. Its mean is NaN if
// no run timed both, and its interval is NaN if only one did.
type ratio struct {
	mean, low, high float64
	cells           int
}

// speed returns the geometric mean over those cells that both have. Each run
// gives one sample, so that a change in the machine's speed between runs cancels
// out, and one within a run widens the interval: Student's, on logarithms.
func (r *results) speed(library string, cells ...cell) ratio {
	logs, used := map[run][]float64{}, 0
	for _, c := range cells {
		other := library
		if library == bestPeer {
			other = r.best(c)
		}
		paired := false
		for at, theirs := range r.times[series{c, other}] {
			if ours, ok := r.times[series{c, rankmesh}][at]; ok {
				logs[at], paired = append(logs[at], math.Log(theirs/ours)), true
			}
		}
		if paired {
			used++
		}
	}
	var samples []float64
	for _, ofRun := range logs {
		if len(ofRun) == used {
			samples = append(samples, stat.Mean(ofRun, nil))
		}
	}
	mean, deviation := stat.MeanStdDev(samples, nil)
	margin := math.NaN()
	if n := float64(len(samples)); n > 1 {
		margin = distuv.StudentsT{Sigma: 1, Nu: n - 1}.Quantile((1+confidence)/2) * stat.StdErr(deviation, n)
	}
	return ratio{math.Exp(mean), math.Exp(mean - margin), math.Exp(mean + margin), used}
}

func (q ratio) String() string {
	digits := 2
	switch {
	case math.IsNaN(q.mean):
		return gap
	case q.mean >= 10:
		digits = 1
	case q.high-q.low < 0.02:
		digits = 3
	}
	if math.IsNaN(q.low) {
		return fmt.Sprintf("%.*f", digits, q.mean)
	}
	return fmt.Sprintf("%.*f (%.*f–%.*f)", digits, q.mean, digits, q.low, digits, q.high)
}

// What the intervals say of a cell.
const (
	won       = "won"
	lost      = "lost"
	undecided = "undecided"
)

// outcome calls a cell won if rankmesh is shown to be faster than every peer
// that ran, and lost if it is shown to be slower than one.
func (r *results) outcome(c cell) string {
	var ratios []ratio
	for _, peer := range peers {
		if q := r.speed(peer, c); q.cells > 0 {
			ratios = append(ratios, q)
		}
	}
	switch {
	case len(ratios) == 0:
		return gap
	case slices.ContainsFunc(ratios, func(q ratio) bool { return q.high < 1 }):
		return lost
	case slices.ContainsFunc(ratios, func(q ratio) bool { return !(q.low > 1) }):
		return undecided
	}
	return won
}
