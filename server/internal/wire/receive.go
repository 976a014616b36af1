package wire

import (
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/rankmesh/rankmesh/internal/rawsock"
)

// An attempt is one nonblocking read. It returns how many bytes it got and how
// many it had room for.
type attempt func(fd uintptr) (n, asked int, err error)

// A receiver is the state of a socket's reads.
//
// Go wakes a goroutine that waits for a socket only when it has nothing else to
// run, so a [Poller] could not. Once a socket has been polled, its reader
// therefore waits on a channel, and another goroutine waits for the socket.
type receiver struct {
	polled  atomic.Bool // a Poller knows the socket
	watched atomic.Bool // watch has started
	nudge   chan struct{}
	edge    atomic.Bool           // watch has seen news since the reader last looked
	ended   atomic.Pointer[error] // why watch has stopped

	// The reader holds mu, except while it waits for a nudge.
	mu      sync.Mutex
	waiting bool // for a nudge, and nobody has read in its place

	// Only the reader, or a poller in its place, touches these. They are kept here
	// so that no read allocates.
	draining bool // Go tells of no more news until a read has found nothing
	drained  bool // the latest read left nothing behind
	try      attempt
	n        int
	err      error
	into     []byte
	// Methods, bound once.
	tryInto   attempt
	tryOrWait func(fd uintptr) bool
	tryOnce   func(fd uintptr)
}

func (r *receiver) init() {
	r.nudge = make(chan struct{}, 1)
	r.tryInto = func(fd uintptr) (int, int, error) {
		n, err := rawsock.Read(fd, r.into)
		return n, len(r.into), err
	}
	r.tryOnce = r.once
	r.tryOrWait = func(fd uintptr) bool {
		r.once(fd)
		return !r.wouldBlock()
	}
}

func (r *receiver) once(fd uintptr) {
	for {
		var asked int
		if r.n, asked, r.err = r.try(fd); r.err == nil || !errors.Is(r.err, syscall.EINTR) {
			r.drained = r.n < asked
			return
		}
	}
}

func (r *receiver) wouldBlock() bool { return r.err != nil && errors.Is(r.err, syscall.EAGAIN) }

func (s *socket) Read(p []byte) (int, error) {
	if s.raw == nil {
		return s.count(s.Conn.Read(p))
	}
	if len(p) == 0 {
		return 0, nil
	}
	s.in.into = p
	return s.receive(s.in.tryInto)
}

// receive repeats an attempt until it gets something.
func (s *socket) receive(try attempt) (int, error) {
	r := &s.in
	r.try = try
	var err error
	if r.polled.Load() {
		err = s.receiveNudged()
	} else {
		err = s.raw.Read(r.tryOrWait)
	}
	switch {
	case err != nil:
	case r.err != nil:
		err = os.NewSyscallError("read", r.err)
	case r.n == 0:
		err = io.EOF
	default:
		return s.count(r.n, nil)
	}
	s.closed.Store(true)
	return s.count(0, err)
}

func (s *socket) count(n int, err error) (int, error) {
	if !s.power.Wait() {
		return 0, net.ErrClosed
	}
	s.received.Add(uint64(n))
	return n, err
}

func (s *socket) receiveNudged() error {
	r := &s.in
	if !r.watched.Load() {
		r.watched.Store(true)
		go s.watch()
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for {
		// The nudge that tells of the end may have merged with one already taken.
		if r.drained && !r.draining && r.ended.Load() == nil {
			r.waiting = true
			r.mu.Unlock()
			<-r.nudge
			r.mu.Lock()
			if !r.waiting {
				r.draining = r.edge.Swap(false)
				return nil
			}
			r.waiting = false
		}
		if err := r.ended.Load(); err != nil {
			return *err
		}
		r.draining = r.edge.Swap(false) || r.draining
		if err := s.raw.Control(r.tryOnce); err != nil || !r.wouldBlock() {
			return err
		}
		r.draining, r.drained = false, true
	}
}

// tryForReader makes a waiting reader's attempt for it, which saves asking first
// whether there is anything to read. It reports whether the reader can go on.
func (s *socket) tryForReader() bool {
	r := &s.in
	if !r.mu.TryLock() {
		return false
	}
	defer r.mu.Unlock()
	if !r.waiting || s.raw.Control(r.tryOnce) != nil || r.wouldBlock() {
		return false
	}
	r.waiting = false
	Signal(r.nudge)
	return true
}

// watch nudges the reader whenever Go has news of the socket, until it closes or
// its deadline passes.
func (s *socket) watch() {
	r := &s.in
	err := s.raw.Read(func(uintptr) bool {
		r.edge.Store(true)
		Signal(r.nudge)
		return false
	})
	r.ended.Store(&err)
	Signal(r.nudge)
}

// Signal puts a value in c, unless it is full.
func Signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
