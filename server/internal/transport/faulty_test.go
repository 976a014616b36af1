//go:build linux

package transport_test

import (
	"errors"
	"math/rand/v2"
	"time"

	"github.com/rankmesh/rankmesh/internal/rawsock"
	"github.com/rankmesh/rankmesh/server/internal/transport"
)

// faults are what one end's paths suffer. The channel's lock guards them.
type faults struct {
	// delays, if set, puts off some reads and writes.
	delays *rand.Rand
	// point is called before each write, and after each read that brings a chunk.
	point func()
	// killed closes each path when it is next used, as the end of the process would.
	killed bool
	// alter may change a chunk before it is written.
	alter func(*transport.Outgoing)
}

var errKilled = errors.New("killed")

// A faulty is a Conn with faults. On a lane it reports a network that caps each connection.
type faulty struct {
	transport.Conn
	*faults
	delayed, closed bool
	delivery        rawsock.Delivery
	chunks          int // written whole
}

func (f *faulty) delay() bool {
	put := f.delays != nil && f.delays.IntN(3) == 0
	f.delayed = f.delayed || put
	return put
}

func (f *faulty) dead() bool {
	if f.killed {
		f.Close()
	}
	return f.closed
}

func (f *faulty) Write(out *transport.Outgoing) (bool, error) {
	if f.point(); f.dead() {
		return false, errKilled
	} else if f.delay() {
		return false, nil
	}
	f.alter(out)
	done, err := f.Conn.Write(out)
	if done {
		f.chunks++
	}
	return done, err
}

func (f *faulty) Read(place transport.Placer) (*transport.Incoming, error) {
	if f.dead() {
		return nil, errKilled
	} else if f.delay() {
		return nil, nil
	}
	in, err := f.Conn.Read(place)
	if in != nil {
		f.point()
	}
	if in != nil && in.Lent && f.killed { // its memory is about to go
		return f.Read(place)
	}
	return in, err
}

func (f *faulty) Arm(read, write bool, wake *func()) error {
	if f.delayed || f.killed {
		f.delayed = false
		(*wake)()
		return nil
	}
	return f.Conn.Arm(read, write, wake)
}

func (f *faulty) CloseWrite() {
	if !f.killed {
		f.Conn.CloseWrite()
	}
}

func (f *faulty) Release(size int) {
	if !f.closed {
		f.Conn.Release(size)
	}
}

func (f *faulty) Close() {
	if !f.closed {
		f.closed = true
		f.Conn.Close()
	}
}

type measuredFaulty struct{ *faulty }

func (f measuredFaulty) Delivery() rawsock.Delivery {
	f.delivery = rawsock.Delivery{Acked: f.delivery.Acked + 1<<20, Busy: f.delivery.Busy + 10*time.Millisecond, Backlog: true}
	return f.delivery
}
