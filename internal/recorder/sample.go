package recorder

import (
	"context"
	"math/rand/v2"
	"time"
)

const (
	// SampleInterval is the mean time between samples.
	SampleInterval = 100 * time.Millisecond
	sampleCapacity = 512
)

// A Sample is a rank's running totals at one moment. Events cover only
// milliseconds of a job of short calls, whereas samples cover at least 50 s.
type Sample struct {
	At time.Duration
	// InCalls is the time for which at least one call has been in progress.
	InCalls time.Duration
	// Calls counts all calls begun, and WorldCalls the collectives among all ranks.
	Calls, WorldCalls, Steps uint64
}

type sampleRing struct {
	ring  [sampleCapacity]Sample
	count uint64
	// ended counts the calls that have ended in this epoch, and seen is the count
	// of beginnings and ends at the latest sample.
	ended, seen uint64
}

// Run takes samples until ctx ends.
func (r *Recorder) Run(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		// A fixed interval could meet a job's steps in the same phase every time.
		case <-time.After(SampleInterval/2 + rand.N(SampleInterval)):
			now := time.Since(r.origin)
			if r.sample(now) {
				r.flows.sample(now)
			}
		}
	}
}

// sample reports whether a call has ended in this epoch: the first one waits for
// ranks to start and to connect, which says nothing about the job's speed.
//
// While no call begins or ends, the totals grow linearly and need no sample, so
// the ring reaches further back in a job of long steps.
func (r *Recorder) sample(now time.Duration) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	s := &r.samples
	if changes := s.ended + r.totals.Calls; s.ended > 0 && (s.count == 0 || changes != s.seen) {
		r.advance(now)
		s.ring[s.count%sampleCapacity], s.seen = r.totals, changes
		s.count++
	}
	return s.ended > 0
}
