package bottleneck

import (
	"slices"
	"time"

	pb "github.com/rankmesh/rankmesh/gen/rankmesh/v1"
)

const (
	// A job is judged by its last usualWindow, or by as long as its last
	// usualCalls and usualSteps took, but only once it has run for minWindow and
	// made minCalls.
	usualWindow            = 30 * time.Second
	usualCalls, usualSteps = 16, 8
	minWindow, minCalls    = 500 * time.Millisecond, 4

	// The window is cut into parts, and the outliers of them at each extreme are
	// left out, so that one pause does not make a rank slow.
	parts, outliers = 8, 2

	// A slow rank costs the others at least minCost of their time, or half of that
	// if it computes for clearlyLonger times as long as they do.
	minCost, clearlyLonger = 0.1, 1.3
	// A rank that costs less than this part of what the slowest does is waiting for it.
	nearSlowest = 0.8
)

// A series is one rank's samples, oldest first.
type series struct {
	rank    int
	samples []*pb.SampleView
	total   activity // in the window
}

// An activity is what a rank did in a stretch of time.
type activity struct {
	computing                float64 // a share of the time
	calls, worldCalls, steps float64
}

// window returns the stretch of time to judge by, or 0.
func window(all []*series) time.Duration {
	if len(all) == 0 || slices.ContainsFunc(all, func(s *series) bool { return len(s.samples) < 2 }) {
		return 0
	}
	w := median(all, (*series).wantedWindow)
	for _, s := range all {
		w = min(w, s.samples[0].GetAge().AsDuration())
	}
	if w < minWindow || median(all, func(s *series) float64 { return s.between(w, 0).calls }) < minCalls {
		return 0
	}
	return w
}

func (s *series) wantedWindow() time.Duration {
	first, last := s.samples[0], s.samples[len(s.samples)-1]
	for _, past := range slices.Backward(s.samples) {
		steps := last.GetSteps() - past.GetSteps()
		if last.GetCalls()-past.GetCalls() >= usualCalls && (steps >= usualSteps || last.GetSteps() == first.GetSteps()) {
			return max(past.GetAge().AsDuration(), usualWindow)
		}
	}
	return first.GetAge().AsDuration()
}

// between returns the activity from one age to a lesser one.
func (s *series) between(from, to time.Duration) activity {
	growth := func(total func(*pb.SampleView) float64) float64 { return s.at(to, total) - s.at(from, total) }
	inCalls := growth(func(v *pb.SampleView) float64 { return v.GetInCalls().AsDuration().Seconds() })
	return activity{
		computing:  min(max(1-inCalls/(from-to).Seconds(), 0), 1),
		calls:      growth(func(v *pb.SampleView) float64 { return float64(v.GetCalls()) }),
		worldCalls: growth(func(v *pb.SampleView) float64 { return float64(v.GetWorldCalls()) }),
		steps:      growth(func(v *pb.SampleView) float64 { return float64(v.GetSteps()) }),
	}
}

// at interpolates a running total.
func (s *series) at(age time.Duration, total func(*pb.SampleView) float64) float64 {
	i := slices.IndexFunc(s.samples, func(v *pb.SampleView) bool { return v.GetAge().AsDuration() < age })
	if i <= 0 { // before the first sample, or after the last
		return total(s.samples[(i+len(s.samples))%len(s.samples)])
	}
	before, after := s.samples[i-1], s.samples[i]
	part := float64(before.GetAge().AsDuration()-age) / float64(before.GetAge().AsDuration()-after.GetAge().AsDuration())
	return total(before) + part*(total(after)-total(before))
}

// excessComputing returns, by rank, the share of time for which each computes
// while the median rank does not.
func excessComputing(all []*series, window time.Duration, size int) []float64 {
	// Under rooted collectives some ranks run ahead. They compute for longer only
	// because they do more, so their time counts at the pace of the last.
	fewest := all[0].total.worldCalls
	for _, s := range all {
		fewest = min(fewest, s.total.worldCalls)
	}
	computing := make([][parts]float64, size)
	for _, s := range all {
		scale := 1.0
		if fewest > 0 && s.total.worldCalls > 1.1*fewest+2 { // more than the window's edges explain
			scale = fewest / s.total.worldCalls
		}
		for i := range parts {
			computing[s.rank][i] = scale * s.between(time.Duration(i+1)*window/parts, time.Duration(i)*window/parts).computing
		}
	}
	var usual [parts]float64
	for i := range usual {
		usual[i] = median(all, func(s *series) float64 { return computing[s.rank][i] })
	}

	excess := make([]float64, size)
	for _, s := range all {
		var differences [parts]float64
		for i := range differences {
			differences[i] = computing[s.rank][i] - usual[i]
		}
		slices.Sort(differences[:])
		for _, d := range differences[outliers : parts-outliers] {
			excess[s.rank] += d / (parts - 2*outliers)
		}
	}
	return excess
}

// slowRanks returns the ranks that the others wait for, and the share of time
// that this costs. partial means that some members have no record.
func slowRanks(all []*series, excess []float64, partial bool) (ranks []int, cost float64) {
	usual := median(all, func(s *series) float64 { return s.total.computing })
	if cost = slices.Max(excess); cost < minCost/2 || cost < minCost && usual+cost < clearlyLonger*usual {
		return nil, 0
	}
	for _, s := range all {
		// A rank that spends long in calls may be waiting for one that we cannot see.
		if excess[s.rank] >= nearSlowest*cost && (!partial || excess[s.rank] > 1-s.total.computing) {
			ranks = append(ranks, s.rank)
		}
	}
	return ranks, cost
}
