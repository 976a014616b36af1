package transport

import (
	"slices"
	"testing"
	"time"

	"github.com/rankmesh/rankmesh/internal/rawsock"
)

// A network has a rate for each connection and one for all, in bytes per second.
type network struct {
	flow, wire float64
	// backlog is whether chunks queue for the network, and not for the reader.
	backlog bool
	// lanes is how many open when more are asked for.
	lanes int
}

// send has a striper send so many chunks of 1 MiB. It returns how many it cut over
// several lanes, and how often it began a trial.
func (n network) send(s *striper, chunks int) (cut, trials int) {
	var lanes [MaxPaths]rawsock.Delivery
	for range chunks {
		open, before := lanes[:1], s.state
		if before != single {
			open = lanes[:n.lanes]
		}
		if before != striped {
			s.observe(open)
		}
		if before == single && s.state == opening {
			trials++
		}
		if s.state < trying {
			open = lanes[:1]
		} else {
			cut++
		}
		took := (1 << 20) / min(n.flow*float64(len(open)), n.wire)
		for i := range open {
			open[i].Acked += uint64(1 << 20 / len(open))
			open[i].Busy += time.Duration(took * float64(time.Second))
			open[i].Backlog = n.backlog
		}
	}
	return cut, trials
}

func TestChunksAreCutOverLanesOnlyWhereThatPays(t *testing.T) {
	const chunks = 10_000
	for name, c := range map[string]struct {
		network
		cut, trials [2]int // least and most
	}{
		"a cap on each connection":    {network{30e6, 1e9, true, MaxPaths}, [2]int{chunks - 20, chunks}, [2]int{1, 1}},
		"a cap, and few lanes":        {network{600e6, 3e9, true, 2}, [2]int{chunks - 30, chunks}, [2]int{1, 1}},
		"a cap, and no further lane":  {network{30e6, 1e9, true, 1}, [2]int{0, 0}, [2]int{1, 1}},
		"a cap just below the wire's": {network{100e6, 125e6, true, MaxPaths}, [2]int{1, chunks / 100}, [2]int{2, 5}},
		"one wire":                    {network{125e6, 125e6, true, MaxPaths}, [2]int{1, chunks / 100}, [2]int{2, 5}},
		"a slow reader":               {network{30e6, 1e9, false, MaxPaths}, [2]int{0, 0}, [2]int{0, 0}},
	} {
		cut, trials := c.send(new(striper), chunks)
		if !slices.IsSorted([]int{c.cut[0], cut, c.cut[1]}) || !slices.IsSorted([]int{c.trials[0], trials, c.trials[1]}) {
			t.Errorf("%s: %d chunks were cut, in %d trials; want %v and %v", name, cut, trials, c.cut, c.trials)
		}
	}
}

func TestACapThatComesAfterAFailedTrialIsFound(t *testing.T) {
	var s striper
	network{125e6, 125e6, true, MaxPaths}.send(&s, 50)
	if s.state != single {
		t.Fatalf("on one wire the state is %d", s.state)
	}
	if (network{30e6, 125e6, true, MaxPaths}).send(&s, 2000); s.state != striped {
		t.Errorf("under a cap the state is %d", s.state)
	}
}

func TestASlowFirstLaneDoesNotFailATrial(t *testing.T) {
	s := striper{state: trying, goal: 45e6}
	var lanes [MaxPaths]rawsock.Delivery
	s.observe(lanes[:])
	for i := range lanes {
		lanes[i] = rawsock.Delivery{Acked: 600e3, Busy: 20 * time.Millisecond}
	}
	lanes[0].Busy = 160 * time.Millisecond
	if s.observe(lanes[:]); s.state != confirming {
		t.Errorf("the state is %d", s.state)
	}
}

func TestATrialOutlastsAPeerThatStripesLater(t *testing.T) {
	s := striper{state: opening, goal: 45e6}
	network{flow: 30e6, wire: 30e6, lanes: MaxPaths}.send(&s, 8)
	s.begun = nil // each send counts from 0
	if (network{30e6, 1e9, true, MaxPaths}).send(&s, 20); s.state != striped {
		t.Errorf("the state is %d", s.state)
	}
}

func TestTakingOtherStreamsShareOfAWireIsNoGain(t *testing.T) {
	for streams := uint64(1); streams < 20; streams++ {
		s := striper{own: 1 << 20, all: streams << 20}
		alone, withAllPaths := 1/float64(streams), MaxPaths/float64(streams-1+MaxPaths)
		if s.gain() <= withAllPaths/alone || streams == 1 && s.gain() != minGain {
			t.Errorf("one of %d streams must gain only %.2f times", streams, s.gain())
		}
	}
}
