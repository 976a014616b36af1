package transport

import (
	"slices"
	"time"

	"github.com/rankmesh/rankmesh/internal/rawsock"
)

// Clouds cap each connection far below the machine. A stream whose chunks queue for
// the network therefore tries cutting them over all its paths, and keeps that up
// only if it is clearly faster: over one wire it costs system calls and gains nothing.
const (
	minStripe  = 32 << 10
	minStriped = 4 * minStripe

	// A rate is measured over at least so much, to outlast a shaper's burst.
	sampleBytes = 2 << 20
	sampleTime  = 20 * time.Millisecond
	// A trial slows a few calls on one wire. So it begins only when, of at least so
	// many chunks, three quarters have found others still queued.
	minChunks = 8
	// minGain is how much faster striping must be, at least.
	minGain = 1.5
	// While no chunk queues, a trial goes on for up to so many samples: the limit may
	// be a peer that is yet to stripe.
	trialSamples = 6
	// A trial that fails is made again after so many samples, and then ever more rarely.
	firstRetry = 128
)

// A Measured is a Conn that runs over TCP.
type Measured interface{ Delivery() rawsock.Delivery }

type striping uint8

const (
	single     striping = iota // on one path, and measuring it
	opening                    // until there are more paths
	trying                     // on all paths, and measuring them
	confirming                 // likewise, after one fast sample, which may be chance
	striped
)

// A striper decides whether to stripe. It does no I/O.
type striper struct {
	state striping
	goal  float64 // the rate at which a trial succeeds, in bytes per second
	left  int     // samples until this trial fails, or the next may begin
	retry int

	// The sample in progress.
	begun            []rawsock.Delivery // each path's, at its beginning
	chunks, backlogs int                // how many it has, and how many of them found a queue
	// These count the bytes of large chunks, of the stream and of its whole channel.
	own, all, allBefore uint64
}

func (t *striper) beginSample(paths []rawsock.Delivery) {
	t.begun, t.chunks, t.backlogs, t.own, t.allBefore = append(t.begun[:0], paths...), 0, 0, 0, t.all
}

// gain returns how much faster striping must be. Where k equal streams share a wire,
// one gets faster by having more paths, but only at the others' cost.
func (t *striper) gain() float64 {
	k := float64(t.all-t.allBefore) / float64(max(t.own, 1))
	return max(minGain, 1.25*k*MaxPaths/(k-1+MaxPaths))
}

// observe takes the state of the paths, from path 1 on, before a large chunk.
func (t *striper) observe(paths []rawsock.Delivery) {
	if t.state == opening {
		if len(paths) > 1 {
			t.state, t.begun, t.left = trying, t.begun[:0], trialSamples-1
		}
		return
	}
	if len(t.begun) != len(paths) {
		t.beginSample(paths)
		return
	}
	// A trial leaves out the first path. That still has what queued on it before, and
	// its acknowledgements wait behind the chunks of a peer that does not stripe yet.
	first := min(1, len(paths)-1)
	if t.chunks++; slices.ContainsFunc(paths[first:], func(p rawsock.Delivery) bool { return p.Backlog }) {
		t.backlogs++
	}
	var acked uint64
	var busy time.Duration
	for i := first; i < len(paths); i++ {
		acked, busy = acked+paths[i].Acked-t.begun[i].Acked, max(busy, paths[i].Busy-t.begun[i].Busy)
	}
	acked = acked * uint64(len(paths)) / uint64(len(paths)-first)
	if acked < sampleBytes || busy < sampleTime || t.state == single && t.chunks < minChunks {
		return
	}
	rate := float64(acked) / busy.Seconds()
	switch {
	case t.state >= trying && rate >= t.goal:
		t.state++
	case t.state >= trying && (t.backlogs > 0 || t.left == 0):
		t.retry = max(firstRetry, 4*t.retry)
		t.state, t.left = single, t.retry
	case t.left > 0:
		t.left--
	case 4*t.backlogs >= 3*t.chunks:
		t.state, t.goal = opening, rate*t.gain()
	}
	t.beginSample(paths)
}

// stripe sends a large chunk, in parts over several paths if that pays.
func (s *Stream) stripe(out *Outgoing) {
	var numbers [MaxPaths]uint32
	var deliveries [MaxPaths]rawsock.Delivery
	t, count := &s.striper, 0
	s.channel.largeBytes += uint64(out.Left)
	t.own, t.all = t.own+uint64(out.Left), s.channel.largeBytes
	for number, p := range s.paths {
		if m, ok := p.conn.(Measured); ok && (number == 1 || number > 1 && count > 0 && t.state != single) {
			if numbers[count] = uint32(number); t.state != striped {
				deliveries[count] = m.Delivery()
			}
			count++
		}
	}
	if before := t.state; before != striped && count > 0 {
		if t.observe(deliveries[:count]); before == single && t.state == opening {
			s.channel.owner.Widen(s.peer, MaxPaths)
		}
	}
	if count = min(count, out.Left/minStripe); t.state < trying || count < 2 {
		s.enqueue(s.writing, out, out.Left)
	} else {
		each := (out.Left/count + 63) &^ 63 // whole elements, and cache lines
		for i, number := range numbers[:count] {
			n := each
			if i == count-1 {
				n = out.Left
			}
			out.NextPath = numbers[(i+1)%count]
			s.enqueue(s.paths[number], out, n)
		}
	}
	out.current, out.later = nil, nil
	s.channel.flush()
}
