package recorder

import (
	"slices"
	"time"
)

// shareWindow is the stretch of time by which ranks compare their computing.
const shareWindow = 30 * time.Second

// ComputingShare returns the part of the last 30 s, or of the epoch if that is
// younger, that the rank spent outside calls. It is unknown until a call has ended.
func (r *Recorder) ComputingShare() (share float64, known bool) {
	now := time.Since(r.origin)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.advance(now)
	s, start := &r.samples, r.totals.At-shareWindow
	at, inCalls := r.totals.At, r.totals.InCalls
	for i := s.count; i > 0 && s.count-i < sampleCapacity && at > start; i-- {
		past := &s.ring[(i-1)%sampleCapacity]
		if past.At >= start {
			at, inCalls = past.At, past.InCalls
		} else {
			at, inCalls = start, inCalls-time.Duration(float64(inCalls-past.InCalls)*(at-start).Seconds()/(at-past.At).Seconds())
		}
	}
	if at == r.totals.At {
		return 0, false
	}
	return 1 - (r.totals.InCalls-inCalls).Seconds()/(r.totals.At-at).Seconds(), true
}

// Lateness returns the share of time for which a rank computes while the median
// of it and its peers does not, given their results of ComputingShare. A rank that
// only waits for another does so inside calls, and so is not late.
func Lateness(own float64, peers []float64) float64 {
	all := append(slices.Clone(peers), own)
	slices.Sort(all)
	return max(0, own-all[(len(all)-1)/2])
}
