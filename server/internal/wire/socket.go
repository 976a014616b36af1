package wire

import (
	"cmp"
	"errors"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/rankmesh/rankmesh/internal/fault/outage"
	"github.com/rankmesh/rankmesh/internal/rawsock"
)

// A socket is the bottom of a link, below TLS if there is any.
type socket struct {
	net.Conn
	raw syscall.RawConn // nil where the direct system calls are not to be had

	power *outage.Switch

	// For the poller, which only looks: fd may be closed under it.
	fd     uintptr
	closed atomic.Bool
	full   atomic.Bool // a write waits for room

	sent, received atomic.Uint64

	in     receiver
	vector rawsock.Vector

	writeMu sync.Mutex
	batched *[]byte // collects writes during batch
	// The state of write, kept here so that it does not allocate.
	piece       [1][]byte
	unsent      [][]byte // piece, until that has gone
	writeErr    error
	writeUnsent func(fd uintptr) bool
}

func newSocket(c net.Conn, settings Settings) *socket {
	s := &socket{Conn: c, power: settings.Power}
	s.power.OnKill(func() { _ = c.Close() })
	if sc, ok := c.(syscall.Conn); ok && rawsock.HaveSocketCalls {
		if raw, err := sc.SyscallConn(); err == nil && raw.Control(func(fd uintptr) { s.fd = fd }) == nil {
			s.raw = raw
			s.in.init()
			s.writeUnsent = func(fd uintptr) bool {
				s.unsent, s.writeErr = s.writeSome(fd, s.unsent)
				return len(s.unsent) == 0 || s.writeErr != nil
			}
			_ = setCongestion(s.fd, settings.Congestion) // a Unix socket has none
		}
	}
	return s
}

func (s *socket) Close() error {
	s.closed.Store(true)
	return s.Conn.Close()
}

func (s *socket) Write(p []byte) (int, error) {
	s.writeMu.Lock()
	defer s.writeMu.Unlock()
	if s.batched != nil {
		*s.batched = append(*s.batched, p...)
		return len(p), nil
	}
	return s.write(p)
}

// write avoids Go's own system call where it can. That one wakes the runtime's
// monitor, which then takes the core some fifty times. writeMu is held.
func (s *socket) write(p []byte) (int, error) {
	if s.raw == nil || len(p) == 0 {
		n, err := s.Conn.Write(p)
		s.sent.Add(uint64(n))
		return n, err
	}
	s.piece[0], s.unsent = p, s.piece[:]
	defer clear(s.piece[:])
	err := s.raw.Write(s.writeUnsent)
	if len(s.unsent) == 0 {
		return len(p), nil
	}
	return len(p) - len(s.unsent[0]), cmp.Or(err, s.writeErr)
}

// writeSome writes what there is room for, and returns the rest of the list,
// which it may change. It runs within raw.Write.
func (s *socket) writeSome(fd uintptr, pieces [][]byte) ([][]byte, error) {
	for len(pieces) > 0 {
		n, err := s.vector.Write(fd, pieces)
		s.full.Store(err != nil && errors.Is(err, syscall.EAGAIN))
		switch {
		case err == nil:
		case errors.Is(err, syscall.EAGAIN):
			return pieces, nil
		case errors.Is(err, syscall.EINTR):
			continue
		default:
			return pieces, os.NewSyscallError("writev", err)
		}
		s.sent.Add(uint64(n))
		for len(pieces) > 0 && n >= len(pieces[0]) {
			n, pieces = n-len(pieces[0]), pieces[1:]
		}
		if n > 0 {
			pieces[0] = pieces[0][n:]
		}
	}
	return nil, nil
}

var batches = sync.Pool{New: func() any { return new([]byte) }}

// batch sends all that fill writes in one go. Those writes never block.
func (s *socket) batch(fill func() error) error {
	b := batches.Get().(*[]byte)
	defer batches.Put(b)
	*b = (*b)[:0]
	s.writeMu.Lock()
	s.batched = b
	s.writeMu.Unlock()

	err := fill()

	s.writeMu.Lock()
	defer s.writeMu.Unlock()
	s.batched = nil
	if err == nil {
		_, err = s.write(*b)
	}
	return err
}
